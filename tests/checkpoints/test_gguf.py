"""GGUF files, against transformers on the values that the gguf package reads from them."""

import random
import shutil

import gguf
import numpy as np
import pytest
import torch

from surefoot import LLM, InvalidRequest, SamplingParams
from surefoot.backends.dequantize import dense, dequantize
from surefoot.checkpoints import open_checkpoint
from surefoot.checkpoints.fusing import fuse
from surefoot.checkpoints.gguf import file as gguf_file
from surefoot.checkpoints.gguf.blocks import TYPES
from surefoot.checkpoints.gguf.header import Header
from surefoot.checkpoints.region import Region
from surefoot.checkpoints.weights import StoredWeights
from surefoot.core.errors import CheckpointError
from tests import tiny_adapters
from tests.checkpoints import gguf_writer
from tests.checkpoints.gguf_writer import AS_FLOATS, TUNED, WIDENED
from tests.models.helpers import (
    distance,
    divergence,
    load,
    load_on,
    logprobs,
    model_logprobs,
    on_ranks,
    transformers_logprobs,
)
from tests.models.test_adapters import adapted_logprobs, on

UP = "model.layers.0.mlp.up_proj"
KINDS = *TUNED, *WIDENED, *AS_FLOATS
LIKE_OTHERS = "mistral", "mixtral", "qwen2", "qwen3", "qwen3_5_moe"  # Or in another test.


@pytest.fixture(autouse=True)
def forget_warnings():
    gguf_file._warn_once.cache_clear()


def marked(cases, quick, thorough=()):
    marks = dict.fromkeys(quick, ()) | dict.fromkeys(thorough, pytest.mark.thorough)
    return [pytest.param(case, marks=marks.get(case, pytest.mark.slow)) for case in cases]


def refusal(name):
    with pytest.raises(CheckpointError) as raised:
        load(name)
    return str(raised.value)


def rewritten(tmp_path, family="llama", **metadata):
    source, architecture = gguf_writer.source(family), gguf_writer.FAMILIES[family][0]
    return gguf_writer.convert(source, tmp_path / "new.gguf", architecture, metadata=metadata)[0]


@pytest.mark.parametrize("family", marked(gguf_writer.FAMILIES, ["llama"], LIKE_OTHERS))
def test_a_family_agrees_with_transformers(family, caplog):
    path, twin = gguf_writer.shared(family)
    assert distance(logprobs(path), transformers_logprobs(twin)) < 2e-4
    assert "not used" not in caplog.text and "mix formats" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_moe"])
def test_tensors_that_the_converter_has_fused_are_taken_apart(family):
    path, twin = gguf_writer.shared(family, "Q8_0", fused=True)
    assert distance(logprobs(path), transformers_logprobs(twin)) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_each_matrix_may_have_another_type(family, caplog):
    path, twin = gguf_writer.shared(family, "mixed")
    expected = transformers_logprobs(twin)
    assert distance(logprobs(path), expected) < 2e-4
    assert ("mix formats" in caplog.text) == (family == "mixtral"), "only experts are widened"
    assert divergence(logprobs(path, "cpu"), expected) < 0.02


@pytest.mark.parametrize("kind", marked([*KINDS, "F16", "BF16"], ["Q4_K", "Q6_K", "Q8_0"]))
def test_any_part_of_a_matrix_has_the_values_that_the_package_reads(kind):
    path, _ = gguf_writer.shared("llama", kind)
    (stored,) = (t for t in gguf.GGUFReader(path).tensors if t.name == "blk.0.ffn_up.weight")
    expected = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
    weights, rows = StoredWeights(open_checkpoint(path)), torch.tensor([7, 3, 200])
    swapped = torch.arange(256).view(4, 64).flip(0).flatten()

    for columns in (slice(0, 256), slice(96, 256), swapped, slice(40, 100)):
        region = Region(rows, columns)
        weight = weights.matrix(UP, 256, 256, region=region)
        wanted = region.of(expected)
        assert torch.equal(dense(weight, wanted.shape[1]).float(), wanted)
        if wanted.shape[1] % 32 == 0:
            assert isinstance(weight, torch.Tensor) == (kind not in TUNED + WIDENED)


@pytest.mark.parametrize("kind", marked(KINDS, ["Q4_K", "Q5_0"]))
def test_a_type_takes_its_size_in_the_file_or_says_how_much_more(kind, caplog):
    path, _ = gguf_writer.shared("llama", kind)
    _, model = load(path, "cpu", "bfloat16")
    stored = sum(tensor.nbytes for tensor in Header(path).tensors.values())
    if kind in TUNED:
        assert model.weight_bytes < 1.07 * stored and not caplog.text
    else:
        assert f"type {kind}, which are widened" in caplog.text
        assert f"take {model.weight_bytes / 2**20:.0f} MiB" in caplog.text
    assert divergence(model_logprobs(model), logprobs(path)) < 2e-3


@pytest.mark.parametrize("kinds", [("Q4_K", "Q5_K"), ("IQ4_XS", "IQ4_NL"), ("Q5_0", "Q4_K")])
def test_related_types_fuse_without_becoming_floats(kinds):
    blocks = [gguf_writer.random_blocks(kind, (3, 512)) for kind in kinds]
    sizes = [gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1] for kind in kinds]
    parts = [
        TYPES[kind].unpack(torch.tensor(data).view(3, -1, size))
        for kind, data, size in zip(kinds, blocks, sizes, strict=True)
    ]
    assert torch.equal(dequantize(fuse(parts, 512)), torch.cat(list(map(dequantize, parts))))


def test_nvfp4_has_a_scale_for_each_matrix(tmp_path):
    scale = {"blk.0.ffn_up.scale": (np.float32([0.25]), "F32")}
    source = gguf_writer.source("llama")
    path, _ = gguf_writer.convert(source, tmp_path / "a.gguf", "llama", "NVFP4", extra=scale)

    weight = StoredWeights(open_checkpoint(path)).matrix(UP, 256, 256)

    expected = Header(path).tensor("blk.0.ffn_up.weight").floats() / 4
    assert torch.equal(dense(weight, 256), torch.tensor(expected))


@pytest.mark.parametrize(
    ("family", "size"),
    [
        ("llama", 2),  # The cut halves a block of 256.
        pytest.param("phi3", 3, marks=pytest.mark.slow),  # Its heads are half a group.
        pytest.param("qwen3_5", 3, marks=pytest.mark.slow),
        pytest.param("gpt_oss", 3, marks=pytest.mark.thorough),
        *(
            pytest.param(each, 2, marks=pytest.mark.thorough)
            for each in [*gguf_writer.FAMILIES][1:]
        ),
    ],
)
def test_ranks_agree_with_one(family, size):
    path, _ = gguf_writer.shared(family)

    def work(backend, group):
        return model_logprobs(load_on(backend, path, group=group))

    assert torch.equal(on_ranks(size, work)[0], logprobs(path, "cpu"))


def test_a_split_model_is_found_by_any_part_or_by_its_folder(tmp_path):
    first, _ = gguf_writer.shared(parts=2)
    second = first.with_name(first.name.replace("00001-of", "00002-of"))
    expected = logprobs(gguf_writer.shared()[0])
    for name in (first, second, first.parent, f"{first.parent}:q4_k_m"):
        assert torch.equal(logprobs(name), expected)

    assert f"{second.name} is missing" in refusal(shutil.copy(first, tmp_path))
    assert "is one of 2 parts" in refusal(shutil.copy(first, tmp_path / "renamed.gguf"))
    (tmp_path / second.name).write_bytes(second.read_bytes()[:-1000])
    assert f"{second.name} is truncated" in refusal(tmp_path / first.name)


def test_a_folder_of_several_models_needs_a_choice(tmp_path):
    for name in ("m.Q8_0.gguf", "m-UD-Q8_0.gguf", "m-Q5_K_M.gguf", "mmproj-Q8_0.gguf", "sha256-0"):
        (tmp_path / name).symlink_to(gguf_writer.shared()[0])
    (tmp_path / "config.json").write_text("{}")  # Publishers leave one beside their files.

    assert open_checkpoint(f"{tmp_path}:Q8_0").config_path.name == "m.Q8_0.gguf"
    assert open_checkpoint(tmp_path / "sha256-0").architectures == ["LlamaForCausalLM"]
    assert "m-Q5_K_M.gguf, m-UD-Q8_0.gguf, m.Q8_0.gguf." in refusal(tmp_path)
    assert "does not exist" in refusal(tmp_path / "typo.gguf")


def test_truncation_anywhere_is_named(tmp_path):
    data, path = gguf_writer.shared()[0].read_bytes(), tmp_path / "cut.gguf"
    for size in (4, 6, 20, 100, 3000, 9000, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        assert refusal(path).startswith(f"{path} is truncated"), size


@pytest.mark.slow
def test_damage_to_the_header_is_named_or_harmless(tmp_path):
    source, path, dice = gguf_writer.shared()[0], tmp_path / "bad.gguf", random.Random(0)
    data = source.read_bytes()
    tensors_at, end = data.index(b"rope_freqs"), data.index(b"output_norm.weight") + 40
    places = [*range(data.index(b"tokenizer.ggml.tokens") + 50), *range(tensors_at, end)]
    refused = 0
    for at in dice.sample(places, 60):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << dice.randrange(8)]) + data[at + 1 :])
        try:
            load(path, max_model_len=64)
        except CheckpointError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 30


@pytest.mark.parametrize("name", ["blk.1.ffn_up.weight", "output_norm.weight"])
def test_weights_that_are_not_numbers_are_named(tmp_path, name):
    path = shutil.copy(gguf_writer.shared()[0], tmp_path / "bad.gguf")
    with path.open("r+b") as file:
        file.seek(Header(path).tensor(name).offset)
        file.write(b"\xff" * 4)
    assert f"the tensor {name} is damaged" in refusal(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"llama.embedding_length": None}, "lacks the metadata llama.embedding_length"),
        ({"llama.embedding_length": "wide"}, "is damaged: in llama.embedding_length"),
        ({"llama.feed_forward_length": 128}, "blk.0.ffn_gate.weight has shape [256, 256]"),
        ({"llama.block_count": 1}, "blk.1.attn_norm.weight has no place"),
        ({"general.architecture": "rwkv7"}, "architecture rwkv7, which cannot be read"),
        ({"general.architecture": "clip"}, "only a vision or audio encoder"),
        ({"llama.pooling_type": 4}, "holds a reranker"),
        ({"general.type": "adapter"}, "holds an adapter"),
    ],
)
def test_metadata_that_does_not_fit_is_explained(tmp_path, metadata, message):
    assert message in refusal(rewritten(tmp_path, **metadata))


def test_a_file_alone_chats_as_its_source_does_with_another_as_its_draft(tmp_path):
    path = rewritten(tmp_path, **{"general.sampling.top_k": 3, "general.sampling.temp": 0.7})
    messages = [{"role": "user", "content": "Hello 안녕 <think>"}]
    params, settings = SamplingParams(temperature=0, logprobs=0), {"max_model_len": 128}
    source, draft = str(gguf_writer.source("llama")), str(gguf_writer.shared("llama", "F16")[0])
    with LLM(source, **settings) as llm:
        (expected,) = llm.chat(messages, params)
    settings |= {"speculative_model": draft, "num_speculative_tokens": 3, "load_format": "gguf"}
    with LLM(str(path), **settings) as llm:
        (ours,), defaults = llm.chat(messages, params), llm.get_default_sampling_params()

    assert ours.prompt_token_ids == expected.prompt_token_ids
    assert ours.outputs[0].text == expected.outputs[0].text and ours.outputs[0].num_accepted
    assert (defaults.top_k, defaults.temperature) == (3, 0.7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["qwen3_5", pytest.param("glm4_moe", marks=pytest.mark.thorough)]
)
def test_the_mtp_head_in_a_file_guesses_as_that_of_its_source(family):
    def accepted(name):
        settings = {"mtp": True, "lookup": False, "speculative_quantization": "none"}
        settings |= {"num_speculative_tokens": 3, "speculative_policy": "fixed"}
        with LLM(str(name), max_model_len=128, speculative_eagle_topk=1, **settings) as llm:
            params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
            return llm.generate("The sky is", params)[0].outputs[0].num_accepted

    path, twin = gguf_writer.shared(family, "F32", mtp=True)
    assert accepted(path) == accepted(twin) > 0


@pytest.mark.slow
def test_an_adapter_of_the_source_fits_its_file(tmp_path):
    """The file's q and k are permuted, and its v has another type."""
    path, twin = gguf_writer.shared()
    adapter = tiny_adapters.build(tmp_path, twin)
    ours, expected = (adapted_logprobs(on("reference"), name, adapter) for name in (path, twin))
    assert distance(ours, expected) < 2e-4 < distance(ours, logprobs(path)) / 100


@pytest.mark.slow
def test_another_file_can_replace_the_weights_but_single_tensors_cannot():
    old, new = (str(gguf_writer.shared("llama", kind)[0]) for kind in ("Q4_K_M", "Q8_0"))

    def scores(llm):
        params = SamplingParams(max_tokens=0, prompt_logprobs=1)
        return llm.generate([[5, 6, 7]], params)[0].prompt_logprobs

    with LLM(old, max_model_len=64) as llm, LLM(new, max_model_len=64) as fresh:
        with pytest.raises(InvalidRequest, match="is a GGUF file"):
            llm.update_weights_from_tensor({"model.norm.weight": torch.ones(256)})
        assert scores(llm) != scores(fresh)
        llm.update_weights_from_disk(new)
        llm.sleep()
        llm.wake_up()
        assert scores(llm) == scores(fresh)


@pytest.mark.slow
def test_bert_embeds_with_the_pooling_that_its_file_names(tmp_path):
    import transformers

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "sky", "##s", "!"]
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=8, num_hidden_layers=1, initializer_range=0.2, **sizes
    )
    model = transformers.BertModel(config, add_pooling_layer=False).eval()
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 1)
    tensors = {
        table.get_name(name, (".weight", ".bias")): (tensor.numpy(), "F32")
        for name, tensor in model.state_dict().items()
    }
    own = {"block_count": 1, "context_length": 512, "embedding_length": 64, "pooling_type": 1}
    own |= {"feed_forward_length": 32, "attention.head_count": 2}
    own |= {"attention.layer_norm_epsilon": 1e-12}
    vocabulary = {"model": "bert", "tokens": [*pieces[:4], "▁the", "▁sky", "s", "▁!"]}
    vocabulary |= {"token_type": [3] * 4 + [1] * 4, "unknown_token_id": 1, "bos_token_id": 2}
    vocabulary |= {"seperator_token_id": 3}
    settings = {f"bert.{key}": value for key, value in own.items()}
    settings |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}

    with LLM(str(gguf_writer.write(tmp_path / "bert.gguf", "bert", settings, tensors))) as llm:
        (ours,) = llm.embed("Thé SKYs, the!")

    assert ours.prompt_token_ids == [2, 4, 5, 6, 1, 4, 7, 3]
    mean = model(torch.tensor([ours.prompt_token_ids])).last_hidden_state[0].mean(0).detach()
    assert distance(torch.tensor(ours.outputs.embedding), mean / mean.norm()) < 1e-4


@pytest.mark.slow
def test_a_decoder_that_names_a_pooling_type_embeds(tmp_path):
    def embedding(name, **settings):
        with LLM(str(name), max_model_len=64, **settings) as llm:
            return torch.tensor(llm.embed("The sky is")[0].outputs.embedding)

    ours = embedding(rewritten(tmp_path, **{"llama.pooling_type": 3}))
    assert distance(ours, embedding(gguf_writer.source("llama"), convert="embed")) < 1e-5


@pytest.mark.thorough
@pytest.mark.parametrize(("family", "name"), [("qwen3", "qwen3vl"), ("qwen3_moe", "qwen3vlmoe")])
def test_the_language_model_of_qwen3_vl(tmp_path, family, name):
    path, twin = gguf_writer.convert(gguf_writer.source(family), tmp_path / "vl.gguf", name)
    assert distance(logprobs(path), transformers_logprobs(twin)) < 2e-4
