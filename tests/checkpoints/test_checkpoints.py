"""Folders as people really have them either load, or get a message with the file and the cause."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from surefoot.checkpoints import open_checkpoint, open_tokenizer_folder
from surefoot.checkpoints.tensors import Tensors
from surefoot.core.errors import CheckpointError
from tests import tiny
from tests.models.helpers import (
    copy,
    distance,
    edit_json,
    edit_tensors,
    load,
    logprobs,
    transformers_logprobs,
)

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 123\n"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def folder(tmp_path, tiny_llama):
    return copy(tiny_llama, tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    return copy(tiny.shared(max_shard_size="200KB"), tmp_path / "sharded")


@pytest.fixture
def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


def refusal(name):
    with pytest.raises(CheckpointError) as caught:
        load(name)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.slow
def test_opening_is_light_and_loading_needs_no_transformers(tiny_llama):
    script = """if True:
        import sys
        from surefoot.checkpoints import hub, open_checkpoint
        checkpoint = open_checkpoint(sys.argv[1])
        checkpoint.precision, checkpoint.identity, checkpoint.tokenizer_folder()
        assert not {"torch", "transformers"} & set(sys.modules)

        from surefoot.backends.reference import ReferenceBackend
        from surefoot.models import load_model
        load_model(checkpoint, ReferenceBackend("float32"), max_model_len=8)
        assert "transformers" not in sys.modules
    """
    run = subprocess.run([sys.executable, "-c", script, tiny_llama], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", ""), "no bars without a terminal"


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("kind", ["folder", "pickled"])
def test_a_loaded_model_holds_on_to_no_file(request, kind):
    folder = request.getfixturevalue(kind)
    _, model = load(folder)
    open_files = [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]
    assert str(folder) not in Path("/proc/self/maps").read_text() + " ".join(open_files)
    assert model.layers == 2


def test_one_expert_is_read_from_a_shard_that_exceeds_memory(tmp_path):
    shape, size = [2**20, 512, 512], 2**40  # The file is sparse.
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}
    header, last = json.dumps({"experts": entry}).encode(), torch.randn(shape[1:])
    path = tmp_path / "model.safetensors"
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(size - last.nbytes, os.SEEK_CUR)
        file.write(last.numpy())
    try:
        with closing(Tensors([path])) as tensors:
            assert torch.equal(tensors.read("experts", shape, part=[shape[0] - 1]), last)
    finally:
        path.unlink()


def test_eos_ids_are_united(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 2, 9], temperature=0.6)
    checkpoint = open_checkpoint(folder)
    assert checkpoint.eos_token_ids == [2, 7, 9]
    assert checkpoint.generation_config["temperature"] == 0.6

    (folder / "generation_config.json").unlink()
    checkpoint = open_checkpoint(folder)
    assert (checkpoint.eos_token_ids, checkpoint.generation_config) == ([2], {})


@pytest.mark.parametrize(
    ("keys", "precision"),
    [
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"torch_dtype": "float16"}, "float16"),
        ({"text_config": {"torch_dtype": "bfloat16"}}, "bfloat16"),
        ({"dtype": None}, "float32"),
    ],
)
def test_precision(folder, keys, precision):
    edit_json(folder / "config.json", drop=["dtype"], **keys)
    assert open_checkpoint(folder).precision == precision


def test_identity_follows_the_weights_not_the_path(folder, tiny_llama):
    assert open_checkpoint(folder).identity == open_checkpoint(tiny_llama).identity
    edit_tensors(folder, lambda t: t | {"model.norm.weight": t["model.norm.weight"] + 1})
    assert open_checkpoint(folder).identity != open_checkpoint(tiny_llama).identity


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder, tiny_llama, encoding):
    for path in (folder / "config.json", folder / "generation_config.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert torch.equal(logprobs(folder), logprobs(tiny_llama))


def test_folders_may_be_relative_or_in_the_home(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("HOME", str(folder.parent))
    for name in ("model", "./model/", "~/model"):
        assert open_checkpoint(name).tokenizer_folder() == folder


def test_a_stored_copy_of_a_tied_embedding(folder, caplog):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert distance(logprobs(folder), transformers_logprobs(tiny.shared())) < 1e-3
    assert "stored weights differ" in caplog.text

    caplog.clear()
    edit_tensors(folder, lambda t: t | {"lm_head.weight": t[EMBEDDING]})
    _, model = load(folder)
    assert model.head is model.embedding
    assert not caplog.text

    with_both = logprobs(folder)
    edit_tensors(folder, lambda t: {name: t[name] for name in t if name != EMBEDDING})
    assert torch.equal(logprobs(folder), with_both)


def test_only_indexed_shards_are_read(sharded, tiny_llama):
    (sharded / "consolidated.safetensors").write_bytes(b"never opened")
    assert torch.equal(logprobs(sharded), logprobs(tiny_llama))


@pytest.mark.parametrize("shards_remain", [False, True])
def test_one_whole_file_outranks_an_earlier_index(sharded, shards_remain):
    for shard in [] if shards_remain else list(sharded.glob("*.safetensors")):
        shard.unlink()
    shutil.copy(tiny.shared(seed=1) / "model.safetensors", sharded)
    assert distance(logprobs(sharded), transformers_logprobs(sharded)) < 1e-3
    assert torch.equal(logprobs(sharded), logprobs(tiny.shared(seed=1)))


def test_a_shard_may_have_the_name_of_a_whole_file(sharded, tiny_llama):
    index, shard = sharded / "model.safetensors.index.json", min(sharded.glob("*.safetensors"))
    index.write_text(index.read_text().replace(shard.name, "model.safetensors"))
    shard.rename(sharded / "model.safetensors")
    assert torch.equal(logprobs(sharded), logprobs(tiny_llama))


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_shards(sharded, tiny_llama, zipped):
    index = sharded / "model.safetensors.index.json"
    for path in sharded.glob("*.safetensors"):
        torch.save(load_file(path), path.with_suffix(".bin"), _use_new_zipfile_serialization=zipped)
        path.unlink()
    renamed = index.read_text().replace(".safetensors", ".bin")
    index.rename(sharded / "pytorch_model.bin.index.json").write_text(renamed)
    assert torch.equal(logprobs(sharded), logprobs(tiny_llama))


def test_a_pickle_runs_no_code(pickled):
    class MakesAFolder:
        def __reduce__(self):
            return Path.mkdir, (pickled / "made",)

    torch.save({"weight": MakesAFolder()}, pickled / "pytorch_model.bin")
    assert "pytorch_model.bin is damaged, or holds Python objects" in refusal(pickled)
    assert not (pickled / "made").exists()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", b"", "is empty"),
        ("config.json", b'{"a": 1,}', "is not valid JSON"),
        ("config.json", b"\xff\x00\x81", "is not valid JSON"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("config.json", b"\n<!DOCTYPE html>", "is a web page"),
        ("generation_config.json", b'{"eos_token_id": ', "is not valid JSON"),
        ("generation_config.json", b'{"eos_token_id": "</s>"}', "eos_token_id must be"),
        ("model.safetensors", b"", "is empty"),
        ("model.safetensors", LFS_POINTER, "git lfs pull"),
        ("model.safetensors", b"PK\3\4" + bytes(100), "is not a safetensors file"),
        ("model.safetensors", b"\4" + bytes(7) + b"{{{{", "has a damaged header"),
        ("model.safetensors", b"GGUF\7" + bytes(100), "is damaged"),
        ("model.safetensors.index.json", b"{}", "has no weight_map"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../b"}}', "not a file of its"),
    ],
)
def test_a_bad_file_is_named(folder, file, content, message):
    (folder / file).write_bytes(content)
    text = refusal(folder)
    assert text.startswith(str(folder / file)) and message in text


@pytest.mark.parametrize("kind", ["folder", "pickled"])
def test_truncation_anywhere_is_named(request, kind):
    folder = request.getfixturevalue(kind)
    (path,) = [*folder.glob("*.safetensors"), *folder.glob("*.bin")]
    whole = path.read_bytes()
    for size in (5, 8, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        assert refusal(folder).startswith(f"{path} is truncated"), size


def test_missing_files(sharded):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    assert f"names {shard.name}, which is missing" in refusal(sharded)
    shard.symlink_to("../blobs/abc")
    assert f"{shard} links to ../blobs/abc, which does not exist" in refusal(sharded)
    (sharded / "model.safetensors.index.json").unlink()
    assert "has shards, but not their index" in refusal(sharded)
    for path in sharded.glob("*.safetensors"):
        path.unlink()
    assert "has no weights" in refusal(sharded)
    (sharded / "config.json").unlink()
    assert "has no config.json" in refusal(sharded)
    (sharded / "adapter_config.json").write_text("{}")
    assert "holds an adapter" in refusal(sharded)


def test_near_misses_of_a_folder(folder):
    assert f"Give its folder, {folder}" in refusal(folder / "model.safetensors")
    assert f"Did you mean {folder}?" in refusal(folder.parent)
    assert "does not exist" in refusal(folder / "missing")
    for name in ("", "a/b/c", "two words", "x" * 5000):
        assert "neither an existing folder nor a model name" in refusal(name)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"intermediate_size": 96}, "has shape [128, 64], but config.json implies [96, 64]"),
        ({"vocab_size": 401}, f"model.safetensors: the tensor {EMBEDDING} has shape [400, 64]"),
        ({"num_hidden_layers": 3}, "model.safetensors has no tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight has no place"),
        ({"attention_bias": True}, "has no tensor model.layers.0.self_attn.q_proj.bias"),
        ({"num_key_value_heads": 3}, "config.json: num_attention_heads must be a multiple"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"hidden_act": "mish"}, "'mish' is not one of silu"),
        ({"architectures": ["FalconForCausalLM"]}, "FalconForCausalLM is not supported. Supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "Supported: LlamaForCausalLM, "),
        ({"architectures": None, "model_type": "vit"}, "vit is not supported"),
        ({"architectures": None, "model_type": None}, "neither `architectures` nor `model_type`"),
    ],
)
def test_a_config_that_does_not_fit(folder, keys, message):
    edit_json(folder / "config.json", **keys)
    assert message in refusal(folder)


def test_tensors_outside_the_layers_only_earn_a_warning(folder, tiny_llama, caplog):
    edit_tensors(folder, lambda t: t | {"v_head.summary.weight": torch.ones(1, 64)})
    assert torch.equal(logprobs(folder), logprobs(tiny_llama))
    assert "v_head.summary.weight" in caplog.text


def test_a_tokenizer_needs_no_model(tmp_path, tiny_llama):
    with pytest.raises(CheckpointError, match=r"has no tokenizer.*--tokenizer"):
        open_tokenizer_folder(tmp_path)
    (tmp_path / "tokenizer.json").write_bytes(LFS_POINTER)
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is a Git LFS pointer"):
        open_tokenizer_folder(tmp_path)
    shutil.copy(tiny_llama / "tokenizer.json", tmp_path)
    assert open_tokenizer_folder(tmp_path) == tmp_path
