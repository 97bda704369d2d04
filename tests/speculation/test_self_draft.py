"""A model drafts for itself. A bad guess changes no text, so these look at acceptance."""

import logging

import pytest
import torch
from msgspec.structs import replace

from surefoot import LLM, SamplingParams
from surefoot.backends import open_backend
from surefoot.backends.cpu.backend import CpuBackend
from surefoot.core.batch import Branch, Span
from surefoot.core.config import EngineConfig
from surefoot.workers import sizing
from surefoot.workers.local import LocalWorker
from surefoot.workers.runner import LocalRunner
from surefoot.workers.sizing import MemoryProfile, cache_sizes
from tests import combination, tiny
from tests.frontend.helpers import totals

GIB = 1 << 30


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def accepted_share(model, **base):
    """Over sampled answers that share a prefix, and are longer than a page and a window."""
    case = {"model": model, "drafter": "self", "lookup": "none", "tree": "chain"}
    prompt = {"prompt_token_ids": tiny.tokenizer().encode(tiny.CORPUS)[:40]}
    params = SamplingParams(seed=0, n=3, max_tokens=40, ignore_eos=True, temperature=0.8)
    with LLM(**combination.engine_settings(case, **base)) as llm:
        llm.generate(prompt, params, use_tqdm=False)
        stats = totals(llm)
    return stats.spec_decode_num_accepted_tokens / stats.spec_decode_num_draft_tokens


@pytest.mark.parametrize(
    "model",
    ["llama", *slow("gemma3", "gemma4_e", "qwen3_5_moe", "deepseek_v3", "gemma3 in transformers")],
)
def test_without_rounding_it_is_always_right_though_it_reads_no_prompt(model, monkeypatch):
    passes = []

    def forward(runner, batch, original=LocalRunner.forward):  # Only drafters call this.
        passes.append(batch)
        original(runner, batch)

    monkeypatch.setattr(CpuBackend, "to_int4", lambda backend, matrix: matrix)
    monkeypatch.setattr(LocalRunner, "forward", forward)
    assert accepted_share(model) == 1
    assert passes and not any(span.tokens for batch in passes for span in batch)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["llama", "mixtral", "gemma3 in transformers"])
def test_rounded_it_is_often_right(model):
    assert 0.25 < accepted_share(model) < 1


@pytest.mark.slow
def test_on_ranks_it_sees_the_drafts_that_were_accepted():
    """A model in int4 has nothing to round, so every miss would be a fault."""
    assert accepted_share("qwen3_5 in int4", tensor_parallel_size=2) == 1


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_a_rounded_matrix_is_close_to_its_source(device, precision):
    check_rounding(open_backend(EngineConfig(model="", device=device), precision))


def check_rounding(ops):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(134, 203) / 14, torch.randn(134), torch.randn(5, 203)
    weight[7] = 0
    for options, most in [({}, 0.1), ({"activation": "silu", "gated": True}, 0.15)]:
        matrix = ops.matrix(weight, bias, **options)
        exact = ops.linear(x.to(ops.device), matrix).clone()
        error = ops.linear(x.to(ops.device), ops.to_int4(matrix)) - exact
        assert 0.02 < error.norm() / exact.norm() < most


def test_the_likeliest_tokens_get_their_exact_logits():
    config = EngineConfig(
        model=str(tiny.shared("gpt2")), device="cpu", self_draft=True, max_total_tokens=64
    )
    worker = LocalWorker(config)
    worker.draft.forward([Span([8], 0, (), [Branch(token, [token]) for token in range(70)])])
    target, draft = worker._models.target, worker._models.self_draft
    exact = target.logits(worker.draft._states, range(70)).clone()
    errors = (draft.logits(worker.draft._states, range(70)) - exact).abs()
    assert errors.gather(1, exact.argmax(1, keepdim=True)).mean() < errors.mean() / 5


@pytest.mark.parametrize(
    ("free", "ranks", "settings", "drafts"),
    [
        (20, 1, {}, True),
        (7, 1, {}, False),
        (20, 3, {}, False),  # They share the machine.
        (20, 1, {"max_total_tokens": 9 << 15}, False),
        (20, 1, {"kv_cache_memory_bytes": 9 * GIB}, False),
        (20, 1, {"max_model_len": 9 << 15}, False),
    ],
)
def test_by_default_it_takes_only_memory_that_is_clearly_spare(free, ranks, settings, drafts):
    config = EngineConfig(model="", max_num_seqs=128, tensor_parallel_size=ranks, **settings)
    profile = MemoryProfile("a", 1 << 20, 0, 64 * GIB, free * GIB, self_draft=2 * GIB)
    sizes = cache_sizes(config, [profile] * ranks, context=1 << 20)
    assert sizes.self_draft == drafts
    if not settings:
        assert sizes.pages == int(0.7 * (free - 2 * drafts) * 1024 / ranks)


@pytest.mark.parametrize("state", [0, 8 << 20])
def test_by_default_it_never_shortens_the_context(state):
    config = EngineConfig(model="", max_num_seqs=128, max_model_len=1 << 17)
    chosen = set()
    for free in range(4 * GIB, 48 * GIB, GIB // 4):
        profile = MemoryProfile("a", 7 << 19, GIB // 2, 64 * GIB, free, state=state)
        without = cache_sizes(config, [profile], 1 << 17)
        sizes = cache_sizes(config, [replace(profile, self_draft=GIB)], 1 << 17)
        assert sizes.pages >= min(without.pages, 1 << 12)
        chosen.add(sizes.self_draft)
    assert chosen == {False, True}


@pytest.mark.parametrize(
    ("settings", "drafts"),
    [
        ({}, True),
        ({"self_draft": False}, False),
        ({"speculation": False}, False),
        ({"quantization": "int8"}, False),
        ({"speculative_quantization": "none"}, False),
        ({"speculative_model": "draft"}, False),
    ],
)
def test_it_is_the_default_for_floats_with_no_other_draft(settings, drafts, monkeypatch, caplog):
    monkeypatch.setattr(sizing, "_LEAST_SELF_DRAFT", 0)
    caplog.set_level(logging.INFO, "surefoot.workers")
    target = tiny.shared("llama")
    if "speculative_model" in settings:
        settings = {"speculative_model": str(tiny.shared_draft(target))}
    config = EngineConfig(model=str(target), device="cpu", max_total_tokens=64, **settings)
    info = LocalWorker(config).info
    assert info.config.self_draft == drafts == ("--no-self-draft" in caplog.text)
    if drafts:
        assert 0 < info.memory["draft"] < info.memory["weights"] / 6
