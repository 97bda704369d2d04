import json
import threading
from random import Random

import jsonschema
import pytest

from surefoot.core.messages import Vocabulary
from surefoot.frontend.structured import StructuredOutputsParams, compile_grammar
from surefoot.sampling.grammar import GrammarCompiler, GrammarError
from tests.frontend.structured.support import EOS_IDS, closed, members, random_schema, vocab


@pytest.mark.parametrize("case", range(60))
def test_every_walk_through_the_masks_fits_the_schema(case):
    random = Random(case)
    schema = random_schema(random)
    output = vocab().walk(vocab().grammar(json=schema), random)
    jsonschema.validate(json.loads(vocab().decode(output)), schema)


@pytest.mark.slow
@pytest.mark.parametrize("case", range(12))
def test_answers_do_not_depend_on_earlier_questions(case):
    random = Random(case)
    fields = [
        {"json": random_schema(random)},
        {"json_object": True},
        {"grammar": 'start: (word "!")+\nword[max_tokens=3]: /[a-z]+/'},  # Cannot roll back.
    ][case % 3]
    used, paths = vocab().grammar(**fields), [[]]
    for _ in range(150):
        path = random.choice(paths[-6:] if random.random() < 0.9 else paths)
        if random.random() < 0.15:
            path = [*path, random.randrange(vocab().size + 3)]  # Mostly a forbidden draft.
        fresh = vocab().grammar(**fields)
        for question in random.sample(["allowed", "forced", "complete"], 3):
            assert getattr(used, question)(path) == getattr(fresh, question)(path)
        if options := members(fresh.allowed(path)):
            paths.append([*path, random.choice(options)])


def test_a_mask_is_not_carried_over_to_a_path_that_looks_alike():
    lark = 'start: "a" TEXT "," | "b" TEXT "}"\nTEXT: /"[a-z]*"/'
    grammar, fresh = vocab().grammar(grammar=lark), vocab().grammar(grammar=lark)
    first, second = ([vocab().encode(c)[0] for c in text] for text in ('a"x', 'b"x'))
    other = grammar.allowed(first)
    assert grammar.allowed(second) == fresh.allowed(second) != other


@pytest.mark.parametrize("draft", [b"x", None])
def test_a_forbidden_draft_allows_nothing_and_harms_nothing(draft):
    grammar = vocab().grammar(regex="[0-9]+")
    path = vocab().encode("1x" if draft else "1") + ([] if draft else [10**6])
    assert (grammar.allowed(path), grammar.forced(path), grammar.complete(path)) == (b"", [], False)
    assert vocab().accepts(grammar, "12")


def test_each_eos_is_allowed_exactly_where_the_text_may_end():
    grammar = vocab().grammar(regex="[0-9]{2,3}")
    one = vocab().encode("1")
    assert not set(EOS_IDS) & set(members(grammar.allowed(one)))
    assert set(EOS_IDS) < set(members(grammar.allowed(one * 2)))
    assert members(grammar.allowed(one * 3)) == EOS_IDS
    assert [grammar.complete(one * count) for count in range(4)] == [False, False, False, True]
    for ended in (one * 2 + EOS_IDS[:1], one * 3 + EOS_IDS):  # As with ignore_eos.
        assert grammar.complete(ended)
        assert members(grammar.allowed(ended)) == EOS_IDS


def test_keys_and_punctuation_are_forced():
    schema = closed({"city": {"const": "Paris"}, "n": {"type": "integer"}})
    grammar = vocab().grammar(json=schema | {"x-guidance": {"whitespace_flexible": False}})
    forced = grammar.forced([])
    assert vocab().decode(forced).startswith('{"city":"Paris","n')
    assert all(members(grammar.allowed(forced[:i])) == [t] for i, t in enumerate(forced))


@pytest.mark.parametrize("text", ["a<|im_end|>b", "<think>", "[TOOL_CALLS] é"])
def test_forced_text_that_names_a_special_token_is_spelt_out(text):
    output = vocab().walk(vocab().grammar(choice=[text]), Random(0))
    assert vocab().decode(output, keep=[]) == text


def test_a_grammar_may_name_its_own_eos():
    grammar = vocab().grammar(grammar='start: "a" <|im_end|>')
    assert members(grammar.allowed(vocab().encode("a"))) == vocab().encode("<|im_end|>")


def test_a_grammar_that_the_model_cannot_follow_fails_alone():
    with pytest.raises(GrammarError, match="no_such_token"):
        vocab().grammar(grammar="start: <no_such_token>")
    assert vocab().accepts(vocab().grammar(choice=["yes"]), "yes")


def test_a_model_without_a_usable_tokenizer_fails_only_its_grammars():
    compiler = GrammarCompiler(Vocabulary(10, [0]), 10)
    compiler.prepare()
    with pytest.raises(GrammarError, match="tokenizer"):
        compiler.compile(compile_grammar(StructuredOutputsParams(regex="a"))).result()
    compiler.close()


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"regex": "[<>a-z/]+"}, "a<think>b</think>"),
        ({"regex": "<think>[0-9]"}, "<think>1"),
        ({"json": {"type": "string"}}, '"<tool_call>"'),
        ({"grammar": 'start: <think> /(?s:.*)/ </think> "1"'}, "<think>a<tool_call></think>1"),
    ],
)
def test_an_added_token_that_is_not_special_is_text_as_well_as_a_marker(fields, text):
    grammar, tokens = vocab().grammar(**fields), vocab().encode(text)
    assert set(tokens) & set(vocab().get_added_vocab().values())
    for length in [*range(len(tokens)), *reversed(range(len(tokens)))]:
        assert tokens[length] in members(grammar.allowed(tokens[:length]))


def test_an_added_token_is_text_only_where_that_text_is_allowed():
    [think], [special] = vocab().encode("<think>"), vocab().encode("<|python_tag|>")
    assert think not in members(vocab().grammar(regex="[<a-z]+").allowed([]))
    assert special not in members(vocab().grammar(regex=".*").allowed([]))


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "[xy](the é){100000000}"},
        {"grammar": "start: /[xy]/ text{100000}\ntext: /(the é){10000}/"},
        {"grammar": 'start: /[xy]/ text\ntext: "the é" text'},
    ],
)
def test_forced_text_may_be_longer_than_memory(fields):
    grammar, output = vocab().grammar(**fields), vocab().encode("x")
    for _ in range(5):
        forced = grammar.forced(output)
        assert members(grammar.allowed(output)) == forced[:1]
        output += forced
    assert len(output) > 100 and ("x" + "the é" * 500).encode().startswith(
        vocab().decode(output).rstrip("\ufffd").encode()
    )


def test_forks_answer_as_grammars_of_their_own():
    schema = random_schema(Random(1))
    shared = vocab().grammar(json=schema)
    vocab().walk(shared, Random(0))
    for seed in range(5):
        alone = vocab().walk(vocab().grammar(json=schema), Random(seed))
        assert vocab().walk(shared.fork(), Random(seed)) == alone


def test_slow_compilations_hold_up_no_other_and_cancelled_ones_do_not_start(monkeypatch):
    import llguidance

    release, started, real = threading.Event(), [], llguidance.LLMatcher

    def matcher(tokenizer, grammar, **options):
        started.append(grammar)
        if "slow" in grammar:
            release.wait()
        return real(tokenizer, grammar, **options)

    monkeypatch.setattr(llguidance, "LLMatcher", matcher)
    compile = vocab().compiler.compile
    try:
        slow = [compile('start: "slow"') for _ in range(20)]
        assert compile('start: "left"').cancel()
        quick = compile('start: "a"').result(timeout=30)
        assert slow[0].cancel() and not slow[1].done()
    finally:
        release.set()
    assert quick.forced([]) == vocab().encode("a") and slow[1].result(timeout=30)
    assert 'start: "left"' not in started
