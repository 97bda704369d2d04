"""What a head that guesses blocks gains, once it has been fitted to a predictable tiny target."""

import functools
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from surefoot.core.config import EngineConfig
from surefoot.core.draws import Sampling
from surefoot.core.messages import Vocabulary
from surefoot.engine.engine import Engine
from surefoot.workers.block_head import LocalBlockHead
from surefoot.workers.runner import LocalRunner
from tests import tiny
from tests.engine.fake import Clock, run, submit
from tests.models.heads.block_twin import Twin, usual
from tests.models.heads.support import SETTINGS, serve
from tests.models.helpers import copy, edit_tensors

pytestmark = pytest.mark.slow

SPOKEN, BLOCK, LENGTH = 64, 6, 40


@functools.cache
def target():
    """It says only its first tokens, and goes mostly by the last one. Also gives some such text."""

    def edit(tensors):
        spoken = (torch.arange(tiny.VOCAB_SIZE) < SPOKEN)[:, None]
        factors = {name: 0.2 for name in tensors if "o_proj" in name}
        factors["lm_head.weight"] = 2.0 * spoken
        return {name: tensor * factors.get(name, 1) for name, tensor in tensors.items()}

    folder = edit_tensors(copy(tiny.shared("llama"), tiny.scratch_folder() / "predictable"), edit)
    model = tiny.in_transformers(folder).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    texts = torch.randint(SPOKEN, (96, 1), generator=generator)
    while texts.shape[1] < 20:
        chances = model(texts, logits_to_keep=1).logits[:, -1].softmax(-1)
        texts = torch.cat([texts, chances.multinomial(1, generator=generator)], dim=1)
    return folder, model, texts


@functools.cache
def fitted(kind):
    (folder, model, texts), (design, entries) = target(), usual(kind)
    entries.get("dflash_config", entries)["block_size"] = BLOCK
    twin = Twin(replace(design, rows=BLOCK), model).fit(texts, steps=35)
    return folder, twin.save(tiny.scratch_folder() / kind, entries)


def requests(temperature=0.0, prompt_length=4, count=6):
    return [
        submit(
            i,
            [(7 * i + 3 * j) % SPOKEN for j in range(prompt_length)],
            LENGTH,
            sampling=Sampling(temperature=temperature, seed=i),
        )
        for i in range(count)
    ]


def tokens_per_step(kind, temperature, branching, nodes, lookup=False):
    limits = {"speculative_eagle_topk": branching, "speculative_num_draft_tokens": nodes}
    asked = requests(temperature)
    served = serve(*fitted(kind), asked, num_speculative_tokens=None, lookup=lookup, **limits)
    return 1 / (1 - served.counts["accepted"] / (len(asked) * LENGTH))


@pytest.mark.parametrize(
    ("kind", "temperature", "least_gain"),
    [
        ("dflash", 0.0, 1.3),
        ("dspark", 0.7, 1.1),
        pytest.param("dflash", 0.7, 1.2, marks=pytest.mark.thorough),
        pytest.param("dflash2", 0.7, 1.03, marks=pytest.mark.thorough),
        # These chains nearly fill their blocks.
        pytest.param("dflash2", 0.0, 1.0, marks=pytest.mark.thorough),
        pytest.param("dspark", 0.0, 1.0, marks=pytest.mark.thorough),
    ],
)
def test_a_tree_from_one_pass_beats_its_best_chain(kind, temperature, least_gain):
    chain, small, large = (
        tokens_per_step(kind, temperature, *limits) for limits in ((1, 7), (10, 7), (10, 32))
    )
    print(f"{kind} at {temperature}: {chain:.2f}, {small:.2f}, {large:.2f}")
    assert chain > 1.2
    assert large >= least_gain * chain


def test_lookups_guesses_join_those_of_the_block():
    alone, both = (tokens_per_step("dspark", 0.7, 10, 32, lookup) for lookup in (False, True))
    assert both > 1.1 * alone


def speedup(block_seconds, asked, monkeypatch):
    """On a clock by which the target takes a second for up to 16 rows. Also gives the counters."""
    clock, counts = Clock(), Counter()

    def timed(runner, name, seconds):
        method = getattr(runner, name)

        def call(self, work):
            rows = sum(span.rows for span in getattr(work, "batch", work))
            clock.now += seconds(self, rows)
            counts[name] += 1
            method(self, work)

        monkeypatch.setattr(runner, name, call)

    timed(LocalRunner, "launch", lambda _, rows: max(1, rows / 16))
    timed(LocalBlockHead, "forward", lambda _, rows: block_seconds * max(1, rows / 16))
    timed(
        LocalBlockHead,
        "store_context",
        lambda head, rows: block_seconds * head.context_share * max(rows / 16, 0.1),
    )
    model, head = map(str, fitted("dspark"))
    settings = {
        name: SETTINGS[name] for name in ("device", "threads", "max_total_tokens", "lookup")
    }
    config = EngineConfig(model=model, speculative_model=head, max_num_seqs=1, **settings)
    with closing(Engine(config, clock=clock)) as engine:
        engine.handle(Vocabulary(tiny.VOCAB_SIZE, []))
        started = clock.now
        counts.clear()
        run(engine, asked)
    plain = sum(max(1, len(each.tokens) / 16) + LENGTH - 1 for each in asked)
    return plain / (clock.now - started), counts


@pytest.mark.parametrize("prompt_length", [4, 64])
def test_a_pass_that_no_single_token_repays_is_run_for_its_whole_block(prompt_length, monkeypatch):
    gain, counts = speedup(1.1, requests(prompt_length=prompt_length), monkeypatch)
    assert gain > 1.3
    assert 0.5 * counts["launch"] < counts["forward"] < counts["launch"]


def test_a_pass_that_no_block_repays_is_left_out(monkeypatch):
    gain, counts = speedup(8.0, requests(), monkeypatch)
    assert gain > 0.95 and counts["forward"] < 3
