"""A pass over a prompt computes the end of the last layer only for the rows that are projected."""

import pytest
import torch

from surefoot.backends.cpu.backend import CpuBackend
from surefoot.core.batch import Branch, Span
from surefoot.core.config import EngineConfig
from surefoot.core.draws import Report
from surefoot.models.layers.blocks import Block
from surefoot.workers import runner
from surefoot.workers.runner import LocalRunner
from surefoot.workers.sizing import CacheSizes
from tests import tiny
from tests.models.helpers import TOKENS, load, load_on, on_ranks

PROMPT_AND_TREE = [Span([0, 1], 0, TOKENS[:40]), Span([2], 0, [5], [Branch(6, [96])])]


def opened(family, eager=False, **options):
    _, model = load(tiny.shared(family), "cpu", **options)
    config = EngineConfig(model="", enforce_eager=eager, max_num_batched_tokens=64)
    return LocalRunner(model, config, CacheSizes(pages=3), context=64)


@pytest.mark.parametrize(
    "options", [{}, {"precision": "bfloat16", "quantization": "int4"}], ids=str
)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3", "gemma4", "gemma4_e", "qwen3_moe"])
def test_rows_that_are_finished_late_have_the_same_bits(family, options, monkeypatch):
    def scores():
        target, found = opened(family, **options), []
        for batch, rows in [
            (PROMPT_AND_TREE, [41, 39, 40]),
            (None, range(20)),
            ([Span([0, 1], 40, [7])], [0]),
        ]:
            if batch:
                target.forward(batch)
            target.project(rows)
            found += target.score(range(len(rows)), [0] * len(rows), Report(tiny.VOCAB_SIZE))
        return found

    late = scores()
    monkeypatch.setattr(runner, "_PROMPT_ROWS", 1000)
    assert all(late) and late == scores()


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=[] if each in ("llama", "gemma4_e") else pytest.mark.thorough)
        for each in tiny.FAMILIES
    ],
)
def test_ranks_finish_rows_late_too_unless_rank_0_keeps_their_states(family):
    folder, config = tiny.shared(family), EngineConfig(model="", max_num_batched_tokens=64)

    def served(tapped):
        def work(backend, group):
            model = load_on(backend, folder, group=group)
            target = LocalRunner(model, config, CacheSizes(pages=3, states=1), 64, tapped=tapped)
            target.forward(PROMPT_AND_TREE[:1])
            target.project([39, 3])
            return target._unfinished, target._logits

        return on_ranks(2, work)[0]

    (late, logits), (also_late, expected) = served(False), served(True)
    assert late and not also_late and torch.equal(logits, expected)


def test_layers_that_borrow_kv_run_only_the_projected_rows_even_of_an_ended_sequence(monkeypatch):
    counts, attend = [], CpuBackend.attention

    def counted(ops, qkv, *arguments):
        counts.append(len(qkv))
        return attend(ops, qkv, *arguments)

    def best(pages):
        target = opened("gemma4_e", eager=True)
        target.forward([Span(table := [1, 0], 0, range(40))])
        del table[pages:]
        target.project([5, 39])
        return target.score([0, 1], [0, 0], Report(3))

    monkeypatch.setattr(CpuBackend, "attention", counted)
    assert best(pages=0) == best(pages=2)
    assert counts == [40, 40, 2, 2] * 2


def test_the_last_layer_finishes_only_the_projected_rows(monkeypatch):
    counts, finish = [], Block.finish

    def counted(block, ops, x, attended):
        counts.append(len(x))
        return finish(block, ops, x, attended)

    monkeypatch.setattr(Block, "finish", counted)
    target = opened("llama", eager=True)
    target.forward(PROMPT_AND_TREE)
    target.project([39, 40, 41])
    assert counts == [42, 3]
