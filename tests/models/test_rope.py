import math

import psutil
import pytest
import torch

from surefoot.checkpoints import open_checkpoint
from surefoot.core.batch import PAGE_SIZE, Branch, Span
from surefoot.core.errors import CheckpointError
from surefoot.models import context_length
from surefoot.models.caches import Caches
from tests import tiny
from tests.models.helpers import TOKENS, copy, distance, load, logprobs, transformers_logprobs

ORIGINAL = {"original_max_position_embeddings": 32}
FACTORS = {"short_factor": [1.5] * 8, "long_factor": [1.0 + i for i in range(8)]}

# A type, its settings, and the context length that they give a model of 64 positions.
SCALINGS = [
    ("default", {}, 64),
    ("linear", {"factor": 4.0}, 256),
    ("dynamic", {"factor": 2.0}, 128),
    ("llama3", ORIGINAL | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}, 64),
    ("yarn", ORIGINAL | {"factor": 4.0}, 128),
    ("yarn", {"factor": 4.0, "attention_factor": 1.3}, 256),
    ("yarn", {"factor": 2.0, "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}, 128),
    ("yarn", {"factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.5}, 256),
    ("longrope", ORIGINAL | FACTORS, 64),
    ("longrope", ORIGINAL | FACTORS | {"factor": 16.0}, 64),
    ("longrope", ORIGINAL | FACTORS | {"attention_factor": 1.4}, 64),
]


@pytest.mark.parametrize(("kind", "settings", "context"), SCALINGS)
def test_every_spelling_matches_transformers(tmp_path, tiny_llama, kind, settings, context):
    spellings = [
        {"rope_theta": 500.0, "rope_scaling": settings | {"type": kind}},
        {"rope_theta": 500, "rope_scaling": settings | {"rope_type": kind}},
        {"rope_parameters": settings | {"rope_type": kind, "rope_theta": 500.0}},
    ]
    results = []
    for spelling in spellings:
        copy(tiny_llama, tmp_path, drop=["rope_parameters"], max_position_embeddings=64, **spelling)
        results.append(logprobs(tmp_path, max_model_len=len(TOKENS)))
        assert context_length(open_checkpoint(tmp_path)) == context

    assert all(torch.equal(result, results[0]) for result in results)
    assert distance(results[0], transformers_logprobs(tmp_path)) < 1e-3


def test_scaling_that_is_added_to_a_newer_config_keeps_its_theta(tmp_path, tiny_llama):
    yarn, newer = {"rope_type": "yarn", "factor": 4.0}, {"rope_type": "default", "rope_theta": 500}
    added = copy(tiny_llama, tmp_path / "added", rope_parameters=newer, rope_scaling=yarn)
    merged = copy(tiny_llama, tmp_path / "merged", rope_parameters=newer | yarn)
    assert torch.equal(logprobs(added), logprobs(merged))


@pytest.mark.parametrize(
    ("for_vllm", "for_transformers"),
    [
        ({"attn_factor": 0.8}, {"attention_factor": 0.8 * (1 + 0.1 * math.log(4))}),
        ({"attn_factor": 0.8, "apply_yarn_scaling": False}, {"attention_factor": 0.8}),
        ({"extrapolation_factor": 0, "apply_yarn_scaling": False}, {"rope_type": "linear"}),
    ],
)
def test_the_keys_that_only_vllm_reads(tmp_path, tiny_llama, for_vllm, for_transformers):
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}
    ours = copy(tiny_llama, tmp_path / "ours", rope_parameters=yarn | for_vllm)
    theirs = copy(tiny_llama, tmp_path / "theirs", rope_parameters=yarn | for_transformers)
    assert distance(logprobs(ours), transformers_logprobs(theirs)) < 1e-3


def test_the_log_says_when_short_prompts_get_long_frequencies(tmp_path, tiny_llama, caplog):
    dynamic = copy(tiny_llama, tmp_path, rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    for folder, short in ((tiny.shared("phi3"), 32), (dynamic, 512)):
        caplog.clear()
        load(folder, max_model_len=short)
        assert not caplog.records
        load(folder)
        [record] = caplog.records
        assert f"--max-model-len {short}." in record.message


def test_a_long_context_takes_no_memory_until_it_is_reached(tiny_llama):
    load(tiny_llama)
    before = psutil.Process().memory_info().rss
    _, model = load(tiny_llama, max_model_len=2**23)
    assert sum(rotations.table.nbytes for rotations in model.rotations.values()) == 512 << 20
    assert psutil.Process().memory_info().rss - before < 64 << 20


def test_late_positions_match_transformers():
    folder, tokens = tiny.shared("gemma3", context=2048), TOKENS * 14
    ours = logprobs(folder, "cpu", tokens)
    assert distance(ours, transformers_logprobs(folder, tokens)) < 1e-3


def test_a_draft_may_be_the_first_to_reach_a_position(tiny_llama):
    ops, model = load(tiny_llama, "cpu", max_model_len=2048)
    caches = Caches(ops, model.keeps, 34).layers
    run, pages = model.compile(caches, 1024, eager=False), range(33)
    run([Span(pages, 0, (TOKENS * 13)[:1024])])
    draft = run([Span(pages, 1024, [], [Branch(7, [33 * PAGE_SIZE])])]).clone()
    assert torch.equal(draft, run([Span(pages, 1024, [7])]))


@pytest.mark.parametrize("name", ["su", "yarn", "longrope"])
def test_phi3_has_three_names_for_longrope(tmp_path, name):
    def spelt(name):
        scaling = FACTORS | {"type": name}
        return copy(tiny.shared("phi3"), tmp_path, drop=["rope_parameters"], rope_scaling=scaling)

    assert distance(logprobs(spelt(name)), transformers_logprobs(spelt("longrope"))) < 1e-3


def test_longrope_factors_follow_the_longest_sequence_to_be_served():
    folder, short = tiny.shared("phi3"), TOKENS[:32]
    with_short_factors = transformers_logprobs(folder, short)
    with_long_factors = transformers_logprobs(folder)[:32]
    assert distance(with_short_factors, with_long_factors) > 0.1

    assert distance(logprobs(folder, tokens=short, max_model_len=32), with_short_factors) < 1e-3
    assert distance(logprobs(folder, tokens=short, max_model_len=33), with_long_factors) < 1e-3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "wibble"}, "'wibble' is not one of .*yarn"),
        ({"rope_type": "linear"}, "needs `factor`"),
        ({"rope_type": "linear", "factor": 0}, "factor"),
        ({"rope_type": "longrope"} | FACTORS | {"long_factor": [1.0]}, "need 8 entries"),
        ({"partial_rotary_factor": 2}, "cannot rotate 32 of 16"),
        ({"rope_theta": "large"}, "rope_theta"),
    ],
)
def test_bad_settings_fail_at_load(tmp_path, tiny_llama, settings, message):
    folder = copy(tiny_llama, tmp_path, rope_parameters=settings)
    with pytest.raises(CheckpointError, match=rf"config\.json: .*{message}"):
        context_length(open_checkpoint(folder))
