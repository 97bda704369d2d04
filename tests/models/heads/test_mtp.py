"""MTP heads: their logits, and when one is used. test_acceptance.py covers their guesses."""

import json
import shutil
from collections import Counter
from contextlib import closing
from random import Random

import pytest
import torch
from safetensors.torch import load_file, save_file

from surefoot import LLM, SamplingParams
from surefoot.core.draws import Report, Sampling
from surefoot.core.errors import CheckpointError, ConfigError
from surefoot.engine.engine import Engine
from tests import tiny, tiny_heads
from tests.checkpoints import packers
from tests.checkpoints.test_hub import hub  # noqa: F401
from tests.engine.fake import run, submit
from tests.frontend.helpers import totals
from tests.models.heads.support import serve, start, worst_error
from tests.models.heads.test_loading import edited
from tests.models.heads.test_logits import REQUESTS


def assert_right_logits(target, **settings):
    logits = serve(tiny_heads.with_mtp(target, steps=0), None, REQUESTS, **settings).logits
    assert worst_error(logits, tiny_heads.mtp_oracle(target, steps=0)) < 1e-3


def uses_mtp(target, head=None, **settings):
    with closing(start(target, head, **settings)) as engine:
        return engine.info.config.mtp


@pytest.fixture
def model(tiny_llama):
    return tiny_heads.with_mtp(tiny_llama, steps=0)


@pytest.mark.parametrize("family", ["qwen3_5", "llama", "nemotron_h"])
def test_each_form(family):
    for engine in ({}, {"enforce_eager": True}, {"device": "reference"}):
        assert_right_logits(tiny.shared(family), **engine)


@pytest.mark.parametrize("family", [name for name in tiny.FAMILIES if name not in tiny.WITHOUT_MTP])
@pytest.mark.slow
def test_each_family_lends_its_block(family):
    assert_right_logits(tiny.shared(family))


def test_qwen_as_published_nests_its_language_model_but_not_its_head(tmp_path):
    target = tiny.shared("qwen3_5_moe")
    flat = tiny_heads.with_mtp(target, steps=0)
    text = json.loads((flat / "config.json").read_text())
    outer = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe"}

    def nested(tensors):
        return {n.replace("model.", "model.language_model."): t for n, t in tensors.items()}

    model = edited(flat, tmp_path, nested, text.keys() - outer, text_config=text, **outer)
    logits = serve(model, None, REQUESTS).logits
    assert worst_error(logits, tiny_heads.mtp_oracle(target, steps=0)) < 1e-3


def test_qwen3_next_needs_no_key_for_its_head(tmp_path):
    model = tiny_heads.with_mtp(tiny.shared("qwen3_next"), steps=0)
    assert uses_mtp(edited(model, tmp_path, without={"mtp_num_hidden_layers"}))


@pytest.mark.slow
def test_beside_a_sharded_target():
    ranks = {"tensor_parallel_size": 2, "speculative_draft_tensor_parallel_size": 2}
    assert_right_logits(tiny.shared("qwen3_5_moe"), **ranks)


@pytest.mark.parametrize("form", ["qwen", "deepseek"])
@pytest.mark.parametrize("format", ["gptq-int4", "fp8-block"])
def test_in_a_quantized_checkpoint(format, form, tmp_path):
    """In Qwen's form `mtp.fc` stays in floats, as exporters leave it."""
    source, twin = tiny_heads.with_mtp(tiny.shared_wide(), form, steps=0), tmp_path / "twin"
    packed = packers.quantize_checkpoint(source, tmp_path / "a", *packers.FORMATS[format], twin)
    ours, floats = (serve(m, None, REQUESTS, device="reference").logits for m in (packed, twin))
    common = {node: row for node, row in ours.items() if node in floats}
    assert worst_error(common, lambda *node: floats[node]) < 1e-5


def test_a_float_head_in_a_quantized_checkpoint_is_rounded(tmp_path):
    source = tiny_heads.with_mtp(tiny.shared_wide(), "qwen", steps=0)
    head = {n: t for n, t in load_file(source / "model.safetensors").items() if "mtp" in n}
    model = edited(tiny.shared_quantized("awq"), tmp_path, head.__or__, mtp_num_hidden_layers=1)

    def size(quantization):
        with closing(start(model, None, speculative_quantization=quantization)) as engine:
            return engine.info.memory["draft"]

    assert size("auto") == size("int8") < size("none") / 3


@pytest.mark.parametrize(
    "family",
    ["qwen3_5", *(pytest.param(f, marks=pytest.mark.slow) for f in ("qwen3_next", "nemotron_h"))],
)
def test_on_a_hybrid_with_prefix_caching_it_changes_no_bit(family):
    """A cached state that had seen a rejected guess would corrupt the turns that resume from it."""
    model, random = tiny_heads.with_mtp(tiny.shared(family)), Random(0)
    chats = [random.choices(range(tiny.VOCAB_SIZE), k=40)] * 2  # They share a system prompt.
    counts, plain = Counter(), {"speculation": False, "enable_prefix_caching": False}
    with closing(start(model, None)) as engine, closing(start(model, None, **plain)) as oracle:
        for turn in range(3):
            chats = [chat + random.choices(range(tiny.VOCAB_SIZE), k=7) for chat in chats]
            requests = [
                submit(
                    2 * turn + i,
                    chat,
                    30,
                    sampling=Sampling(temperature=i, seed=i),
                    logprobs=Report(2),
                )
                for i, chat in enumerate(chats)
            ]
            answers = run(engine, requests, counts)
            assert answers == run(oracle, requests)
            chats = [chat + answer.tokens for chat, answer in zip(chats, answers, strict=True)]
    assert counts["drafted"] > counts["accepted"] > 0.15 * 6 * 30
    assert counts["cache_hits"] > 0.9 * 2 * (77 + 114)


def test_it_is_the_default_draft(model, tiny_llama, caplog):
    assert uses_mtp(model)
    assert not uses_mtp(model, tiny.shared_draft(tiny_llama))
    assert not uses_mtp(model, tiny_heads.shared("mlp", tiny_llama))
    assert not uses_mtp(tiny_llama)
    for off in ({"mtp": False}, {"speculation": False}, {"speculation": False, "mtp": True}):
        with closing(start(model, None, **off)) as engine:
            assert "draft" not in engine.info.memory
    assert not caplog.records


def without(*parts):
    return lambda tensors: {n: t for n, t in tensors.items() if not any(p in n for p in parts)}


@pytest.mark.parametrize(
    ("dropped", "cause"),
    [("mtp.", "no MTP head, although"), ("mtp.layers.0.mlp", "no tensor mtp.layers.0.mlp")],
)
def test_a_lost_head_is_an_error_only_if_asked_for(dropped, cause, tiny_llama, tmp_path, caplog):
    model = edited(tiny_heads.with_mtp(tiny_llama, "qwen", steps=0), tmp_path, without(dropped))
    with closing(start(model, None)) as engine:
        first = engine.info
    (warning,) = caplog.messages
    assert "Starting without MTP" in warning and cause in warning
    with closing(Engine(first.config)) as restarted:
        assert restarted.info.config == first.config and caplog.messages == [warning]
    with pytest.raises((ConfigError, CheckpointError), match=cause):
        start(model, None, mtp=True)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_asking_a_model_without_one_is_refused(family, load_format):
    with pytest.raises(ConfigError, match=r"MTP was asked for.* has no MTP head"):
        start(tiny.shared(family), None, mtp=True, load_format=load_format)


def test_a_fine_tune_can_use_the_head_of_its_base_model(model, tiny_llama):
    logits = serve(tiny_llama, model, REQUESTS, mtp=True).logits
    assert worst_error(logits, tiny_heads.mtp_oracle(tiny_llama, steps=0)) < 1e-3
    with pytest.raises(CheckpointError, match=r"has shape \[64\], but config.json implies \[128\]"):
        start(tiny.shared_wide(), model, mtp=True)


def test_deepseek_stores_copies_of_the_tables_and_maybe_more_layers(model, tmp_path, caplog):
    def more(tensors):
        table = tensors["lm_head.weight"]
        tensors |= {
            f"model.layers.2.{n}.weight": table for n in ("embed_tokens", "shared_head.head")
        }
        return tensors | {n.replace("layers.2.", "layers.3."): t for n, t in tensors.items()}

    assert uses_mtp(edited(model, tmp_path, more, num_nextn_predict_layers=2))
    assert not caplog.records


@pytest.mark.parametrize(
    "family", ["qwen3_5_moe", pytest.param("nemotron_h", marks=pytest.mark.slow)]
)
def test_with_random_weights(family, tmp_path):
    model = tiny_heads.with_mtp(tiny.shared(family), steps=0)
    shutil.copytree(model, tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["model.safetensors"])
    settings = {"speculative_policy": "fixed", "lookup": False, "load_format": "dummy"}
    with LLM(tmp_path, speculative_config={"method": "mtp"}, **settings) as llm:
        llm.generate("The sky", SamplingParams(max_tokens=4, ignore_eos=True), use_tqdm=False)
        assert totals(llm).spec_decode_num_draft_tokens > 0


def test_a_shard_that_holds_only_the_head_is_downloaded(model, hub):  # noqa: F811
    tensors = load_file(model / "model.safetensors")
    head = {name: tensor for name, tensor in tensors.items() if ".layers.2." in name}
    save_file(head, hub.folder / "mtp.safetensors")
    shutil.copy(model / "config.json", hub.folder)
    path = hub.folder / "model.safetensors.index.json"
    files = json.loads(path.read_text())["weight_map"] | dict.fromkeys(head, "mtp.safetensors")
    path.write_text(json.dumps({"weight_map": files}))
    ours, local = (serve(name, None, REQUESTS).logits for name in ("owner/model", model))
    assert local and all(torch.equal(row, ours[node]) for node, row in local.items())
