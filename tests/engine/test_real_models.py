"""The engine over tiny real models, where a draft differs from its target or a grammar rules."""

import json
import threading
from collections import Counter

import llguidance
import pytest

from surefoot.core.config import EngineConfig
from surefoot.core.draws import Report, Sampling
from surefoot.core.errors import ConfigError
from surefoot.core.messages import Abort, ThinkingBudget, Vocabulary
from surefoot.engine.engine import Engine
from surefoot.frontend.structured import StructuredOutputsParams, compile_grammar
from surefoot.system.memory import Memory, memory
from surefoot.workers import sizing
from tests import tiny
from tests.engine.fake import run, submit

FIXED = {"speculative_policy": "fixed", "speculative_num_draft_tokens": 8}
PROMPT = list(range(40, 60))


def start(model, **settings):
    engine = Engine(EngineConfig(model=str(model), threads=1, **settings))
    tokenizer_json = tiny.tokenizer().backend_tokenizer.to_str()
    engine.handle(Vocabulary(tiny.VOCAB_SIZE, [tiny.EOS_ID], tokenizer_json))
    return engine


def as_without_speculation(model, requests, caplog, **settings):
    counts = Counter()
    answers = run(start(model, **FIXED | settings), requests, counts)
    assert answers == run(start(model, speculation=False), requests)
    assert not caplog.records
    return answers, counts


def grammar(**spec):
    return compile_grammar(StructuredOutputsParams(**spec))


@pytest.mark.parametrize(("target_padding", "draft_padding"), [(48, 0), (0, 48)])
def test_a_draft_may_be_padded_differently(target_padding, draft_padding, caplog):
    target = tiny.shared("llama", vocab_padding=target_padding)
    draft = tiny.shared_draft(target, vocab_padding=draft_padding)
    last = tiny.VOCAB_SIZE + target_padding - 1
    sampling = Sampling(temperature=2.0, repetition_penalty=1.1, logit_bias={last: 1.0})
    request = submit(0, [last, *PROMPT], 100, sampling=sampling, logprobs=Report(1))
    (answer,), counts = as_without_speculation(
        target, [request], caplog, speculative_model=str(draft), lookup=False
    )
    assert max(answer.tokens) < tiny.VOCAB_SIZE
    assert counts["accepted"] > 50


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_draft_may_have_a_shorter_context(family, caplog):
    target = tiny.shared(family)
    settings = {"speculative_model": str(tiny.shared_draft(target, context=64)), "lookup": False}
    _, counts = as_without_speculation(target, [submit(0, PROMPT, 100)], caplog, **settings)
    assert 10 < counts["accepted"] < 64 - len(PROMPT)


def test_no_row_lies_past_the_last_position(caplog):
    target = tiny.shared("gpt2", context=32)
    requests = [submit(i, range(40, 66 + i), 100) for i in range(6)]
    answers, _ = as_without_speculation(target, requests, caplog, speculative_model=str(target))
    assert [(len(a.tokens), a.finish) for a in answers] == [(6 - i, "length") for i in range(6)]


def test_shared_noise_keeps_a_draft_right_at_a_high_temperature(tiny_llama, tiny_draft, caplog):
    request = submit(0, PROMPT, 200, sampling=Sampling(temperature=1.5, seed=3))
    settings = {"speculative_model": str(tiny_draft), "lookup": False, "num_speculative_tokens": 1}
    _, counts = as_without_speculation(
        tiny_llama, [request], caplog, speculative_eagle_topk=1, **settings
    )
    assert counts["accepted"] > 0.7 * counts["drafted"]


@pytest.mark.parametrize("penalty", [2.0, -2.0])
def test_only_kept_tokens_are_penalized(penalty, tiny_llama, tiny_draft, caplog):
    request = submit(0, [40, 41] * 10, 60, sampling=Sampling(frequency_penalty=penalty))
    _, counts = as_without_speculation(
        tiny_llama, [request], caplog, speculative_model=str(tiny_draft)
    )
    assert 20 < counts["accepted"] < counts["drafted"]


def test_eos_is_barred_for_exactly_min_tokens(tiny_llama, caplog):
    eager_to_end = Sampling(logit_bias={tiny.EOS_ID: 100.0})
    request = submit(0, PROMPT, 50, sampling=eager_to_end, min_tokens=10, stop_token_ids=[2])
    (answer,), counts = as_without_speculation(
        tiny_llama, [request], caplog, speculative_model=str(tiny_llama)
    )
    assert (len(answer.tokens), answer.tokens[-1], answer.finish) == (11, tiny.EOS_ID, "stop")
    assert counts["steps"] < 6


def test_a_thought_is_closed_at_its_budget_however_it_was_drafted(tiny_llama, caplog):
    closing = tiny.VOCAB_SIZE - 1
    unwilling = Sampling(logit_bias={closing: -100.0, closing - 1: -100.0})
    budgets = [ThinkingBudget(7, None, closing), ThinkingBudget(7, closing - 1, closing)]
    requests = [
        submit(i, PROMPT, 20, sampling=unwilling, thinking_budget=budget)
        for i, budget in enumerate(budgets)
    ]
    (thinker, other), counts = as_without_speculation(
        tiny_llama, requests, caplog, speculative_model=str(tiny_llama)
    )
    assert [i for i, token in enumerate(thinker.tokens) if token == closing] == [7]
    assert closing not in other.tokens and counts["accepted"] > 20


def test_forced_tokens_are_drafted_and_a_complete_grammar_stops(tiny_llama, caplog):
    said = "Once upon a time there was a little goat that lived in the mountains"
    request = submit(0, PROMPT, 100, grammar=grammar(choice=[said]), min_tokens=90)
    (answer,), counts = as_without_speculation(tiny_llama, [request], caplog, lookup=False)
    assert (tiny.tokenizer().decode(answer.tokens), answer.finish) == (said, "stop")
    assert counts["accepted"] == counts["drafted"] > 0.7 * len(answer.tokens)


def test_eos_ends_a_grammar_even_where_it_is_otherwise_ignored(tiny_llama):
    sampling = Sampling(logit_bias={tiny.EOS_ID: 100.0})
    request = submit(
        0, PROMPT, 50, grammar=grammar(regex="[0-9]+"), sampling=sampling, min_tokens=3
    )
    (answer,) = run(start(tiny_llama), [request])
    assert (answer.tokens[3:], answer.finish) == ([tiny.EOS_ID], "stop")


def test_a_grammar_survives_forbidden_drafts_and_preemption(tiny_llama, tiny_draft, caplog):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 12, "maxItems": 12}
    fields = {"grammar": grammar(json=schema)}
    requests = [
        submit(i, [40 + i] * 30, 120, sampling=Sampling(temperature=1.0, seed=i), **fields)
        for i in range(4)
    ]
    answers, counts = as_without_speculation(
        tiny_llama, requests, caplog, speculative_model=str(tiny_draft), max_total_tokens=5 * 32
    )
    assert counts["preemptions"] > 0 and counts["drafted"] > counts["accepted"] > 0
    for answer in answers:
        assert len(json.loads(tiny.tokenizer().decode(answer.tokens))) == 12


def test_a_grammar_that_is_being_compiled_holds_up_nobody(tiny_llama, monkeypatch):
    engine, yes = start(tiny_llama, speculation=False), grammar(choice=["yes"])
    go_on, matcher = threading.Event(), llguidance.LLMatcher
    monkeypatch.setattr(llguidance, "LLMatcher", lambda *a, **k: go_on.wait() and matcher(*a, **k))
    try:
        for seq_id in (0, 1):
            engine.handle(submit(seq_id, PROMPT, grammar=yes))
        engine.handle(submit(2, PROMPT, 3))
        finishes = [[update.finish for update in engine.step().updates] for _ in range(4)]
        assert finishes == [[None], [None], ["length"], []]
        assert (engine.busy, engine.load().waiting, engine.load().pool_usage) == (True, 2, 0)
        engine.handle(Abort([0]))
    finally:
        go_on.set()
    ended = []
    while engine.busy:
        ended += [(u.id, u.finish) for u in engine.step().updates if u.finish]
    assert ended == [(1, "stop")]


def test_a_restart_from_the_settled_config_is_the_same_engine(tiny_llama):
    info = start(tiny_llama).info
    assert Engine(info.config).info == info
    assert start(tiny_llama, max_num_seqs=2, speculation=False).info.fingerprint == info.fingerprint
    others = {"dtype": "bfloat16", "max_model_len": 64, "quantization": "int8"}
    for name, value in (others | {"kv_cache_dtype": "fp8"}).items():
        assert start(tiny_llama, **{name: value}).info.fingerprint != info.fingerprint


@pytest.mark.parametrize("kv_format", ["fp8", "int8"])
def test_an_8_bit_kv_nearly_doubles_the_tokens_that_fit(tiny_llama, kv_format):
    settings = {"dtype": "bfloat16", "kv_cache_memory_bytes": 1 << 22}
    floats = start(tiny_llama, **settings).info.pages
    assert 1.85 < start(tiny_llama, **settings, kv_cache_dtype=kv_format).info.pages / floats < 2


def test_the_pool_fits_the_memory_or_the_engine_says_why_not(tiny_llama, monkeypatch, caplog):
    def pages(free, **settings):
        monkeypatch.setattr(sizing, "memory", lambda: Memory(1 << 30, free))
        return start(tiny_llama, **settings).info.pages

    page_bytes = 2 * 32 * 2 * 2 * 16 * 4
    assert pages(1 << 30, max_num_seqs=2) == 2 * 512 // 32
    assert 4 << 20 < pages(32 << 20) * page_bytes < 24 << 20
    with pytest.raises(ConfigError, match="of memory is free"):
        pages(1 << 20)
    with pytest.raises(ConfigError, match="Lower --max-total-tokens"):
        pages(1 << 30, max_total_tokens=10**9)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/pod/box",
            {
                "pod/box/memory.max": "max",
                "pod/memory.max": "1000",
                "pod/memory.current": "700",
                "pod/memory.stat": "anon 500\ninactive_file 150\nactive_file 50",
            },
        ),
        (
            "5:cpu:/\n4:memory:/not/visible",
            {
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.usage_in_bytes": "700",
                "memory/memory.stat": "total_inactive_file 200",
            },
        ),
    ],
)
def test_memory_is_bounded_by_every_cgroup_above(line, files, tmp_path):
    assert memory(tmp_path).total > 1000
    files = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in (files | {"proc/self/cgroup": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert memory(tmp_path) == Memory(total=1000, free=500)
