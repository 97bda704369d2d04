"""Replies that are a series of messages: gpt-oss's Harmony, and Muse's."""

import functools
import json
import re
from random import Random

import jsonschema
import pytest

from surefoot.core.errors import ConfigError, InvalidRequest
from surefoot.frontend.parsers import ReplyFormat
from surefoot.frontend.structured import StructuredOutputsParams
from tests.frontend.parsers.spellings import as_minimax, dump
from tests.frontend.parsers.test_parsers import (
    AWKWARD,
    NO_TOKENS,
    check_every_cut,
    parse,
    random_call,
    summary,
)
from tests.frontend.parsers.test_plans import PERSON, STRICT, TOOLS, check_calls
from tests.frontend.structured.support import Vocab
from tests.frontend.text.test_stops import said

START = "<|start|>assistant"
MARKERS = ["<|start|>", "<|message|>", "<|channel|>", "<|constrain|>", "<|end|>", "<|eom|>"]


class Harmony:
    name, template, end = "openai", "<|channel|>final<|message|>", "<|end|>"
    thought, aside, answer = (
        f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final")
    )
    headers = (
        "<|channel|>commentary to=functions.{} <|constrain|>json",  # As the model writes it.
        " to=functions.{}<|channel|>commentary json",  # As its template does.
        "<|channel|>analysis to=functions.{} code",
        "<|channel|>commentary to=functions.{}<|channel|>commentary",
    )

    @classmethod
    def call(cls, name, arguments, variant=0):
        return f"{cls.headers[variant % 4].format(name)}<|message|>{dump(arguments)}"


class Muse:
    name, template, end = "muse_glimmer", "<|message|><atem:function_calls>", "<|eom|>"
    thought, aside, answer = (f" to={name}<|message|>" for name in ("self", "commentary", "user"))

    @staticmethod
    def call(name, arguments, variant=0):
        body = as_minimax([(name, arguments)], "atem:function_calls", "atem:")
        return f" to={name}<|message|>{body}"


each_model = pytest.mark.parametrize("model", [Harmony, Muse])


def joined(model, *messages):
    return (model.end + START).join(filter(None, messages))


@functools.cache
def vocab(markers=True):
    return Vocab(markers, ["analysis", "=self"] * markers, MARKERS)


def plan(model, markers=True, prompt=START, **options):
    return ReplyFormat(vocab(markers), model.template).plan(prompt, **options)


def accepted(model, texts, markers=True, **options):
    grammar = vocab(markers).grammar(plan(model, markers, **options).constraint)
    return [int(vocab(markers).accepts(grammar, text)) for text in texts]


def read(model, text, **options):
    return parse(model.name, text, **options)


@each_model
def test_a_reply_comes_back_as_it_was_written(model):
    for case in range(16):
        random = Random(case)
        calls = [random_call(random) for _ in range(random.randint(0, 2))]
        thought = random.choice(["", "Is a < b?\n\nSay <|en or <|eo, to=you.\n"])
        content = random.choice(["", "Let me look: a < b [1]."])
        text = joined(
            model,
            thought and model.thought + thought,
            content and (model.aside if calls else model.answer) + content,
            *(model.call(*call, case) for call in calls),
        )
        assert read(model, text) == (thought, content, [(n, dump(a)) for n, a in calls])


@each_model
def test_any_text_parses_alike_however_it_is_cut(model):
    calls = [model.call("note", {"text": "a", "count": 7}), model.call("say", {"input": "b"})]
    text = joined(model, model.thought + "a", model.aside + "b", *calls, model.answer + "c")
    for case in range(40):
        random = Random(case)
        pieces = re.findall(r"<\|\w+\|>|\w+|.", text, re.DOTALL)
        for _ in range(random.randint(1, 8)):
            at = random.randrange(len(pieces))
            noise = random.choices([*pieces, *AWKWARD], k=random.randint(0, 3))
            pieces[at : at + random.randint(0, 2)] = noise
        repr(read(model, "".join(pieces), separate_reasoning=case % 4 > 0)).encode()


@each_model
def test_a_reply_that_is_cut_short_shows_no_header(model):
    text = joined(model, model.thought + "Hm", model.answer + "Yes")
    ends = [match.end() for match in re.finditer(r"<\|\w+\|>|\w+", text)]
    for end in ends:
        reasoning, content, _ = read(model, text[:end], is_cut=True)
        assert reasoning in ("", "Hm") and content in ("", "Yes"), text[:end]


@each_model
def test_a_call_that_is_cut_anywhere_is_not_whole_and_leaks_no_tag(model):
    check_every_cut(model.name, lambda calls: joined(model, *(model.call(*c) for c in calls)))


@each_model
@pytest.mark.parametrize("has_end", [True, False])
def test_a_turn_that_the_model_makes_up_is_dropped(model, has_end):
    made_up = joined(model, "<|start|>user<|message|>more", model.answer + "Yes")
    assert read(model, f"{model.answer}hi{model.end * has_end}{made_up}") == ("", "hi", [])


@pytest.mark.parametrize(
    ("model", "text", "expected"),
    [
        (Harmony, " No header. ", ("", " No header. ", [])),
        (Harmony, "<|channel|>final No marker.", ("", " No marker.", [])),
        (Harmony, "<|channel|>final <|constrain|>json<|message|>{}<|end|>", ("", "{}", [])),
        (Harmony, f"{Harmony.thought}a<|end|>{Harmony.answer}b", ("a", "b", [])),
        (Harmony, f"{Harmony.thought}a{START}{Harmony.thought}b", ("a\nb", "", [])),
        (Harmony, joined(Harmony, Harmony.aside + "a", Harmony.answer + "b"), ("", "a\nb", [])),
        (Harmony, "<|channel|>analysis to=python<|message|>1 + 1", ("1 + 1", "", [])),
        (Harmony, "<|channel|>commentary to=now<|message|>", ("", "", [("now", "{}")])),
        (Harmony, " to=functions.say<|message|>a < b", ("", "", [("say", "a < b")])),
        (Harmony, ' to=functions.note<|message|>{"a": "b', ("", "", [("note", '{"a": "b')])),
        (Harmony, "<|channel|>commentary to=browser.search<|message|>{}", ("{}", "", [])),
        (Harmony, f"{Harmony.thought}a<|end|>It is 4.", ("a", "It is 4.", [])),
        (Muse, " to be", ("", " to be", [])),
        (Muse, "<|message|>a", ("", "a", [])),
        (Muse, " to=selfie<|message|>a", ("", "a", [])),
        (Muse, Muse.call("now", {}).replace("to=now", "to=now.now"), ("", "", [("now", "{}")])),
    ],
)
def test_what_models_really_write(model, text, expected):
    assert read(model, text) == expected


@each_model
def test_the_reply_goes_on_from_where_the_prompt_ends(model):
    rest = joined(model, "a", model.answer + "b")
    asked = f"<|start|>user<|message|>{START}{model.thought}{model.end}{START}"
    assert read(model, model.thought + rest, prompt=asked) == ("a", "b", [])
    assert read(model, rest, prompt=f"{asked}{model.thought}Hm") == ("a", "b", [])
    assert read(model, " is blue", prompt=f"{asked}{model.answer}It") == ("", " is blue", [])
    closed = f"{asked}{model.answer}Yes{model.end}"
    assert read(model, START + model.thought + rest, prompt=closed) == ("a", "b", [])

    texts = ["b", model.answer + "b", rest, START + model.answer + "b"]
    for prompt, expected in [
        (asked, [0, 1, 0, 0]),
        (asked + model.answer, [1, 0, 0, 0]),
        (closed, [0, 0, 0, 1]),
    ]:
        constraint = StructuredOutputsParams(choice=["b"])
        assert accepted(model, texts, prompt=prompt, constraint=constraint) == expected


@each_model
def test_thinking_may_stay_in_the_content(model):
    text = joined(model, model.thought + "a", model.answer + "b")
    assert read(model, text, separate_reasoning=False) == ("", "<think>a</think>\nb", [])


@each_model
@pytest.mark.parametrize("markers", [True, False], ids=["tokens", "spelt"])
def test_what_the_model_may_choose(model, markers):
    good, bad = model.call("get_count", {"n": 1}), model.call("get_count", {"n": 100})
    thought, person = model.thought + "Hm, {a} < b.", '{"name": "Ada", "age": 1}'
    texts = [
        joined(model, thought, model.answer + "Hi <"),
        joined(model, thought, model.answer + person),
        good,
        joined(model, thought, good),
        joined(model, thought, model.aside + "Wait.", good),
        joined(model, good, good),
        joined(model, thought, bad),
        model.call("fly", {}),
    ]
    allows, several = functools.partial(accepted, model, texts, markers), int(model is Muse)
    constraint = StructuredOutputsParams(json=PERSON)
    assert allows(tools=TOOLS) == [1, 1, 1, 1, 1, several, 0, 0]
    assert allows(tools=TOOLS, parallel_tool_calls=False) == [1, 1, 1, 1, 1, 0, 0, 0]
    assert allows(tools=TOOLS, tool_choice="required") == [0, 0, 1, 1, 0, several, 0, 0]
    assert allows(tools=TOOLS, tool_choice=TOOLS[1]) == [0, 0, 1, 1, 0, 0, 0, 0]
    assert allows(tools=TOOLS, constraint=constraint) == [0, 1, 1, 1, 0, several, 0, 0]
    assert allows(constraint=constraint) == [0, 1, 0, 0, 0, 0, 0, 0]
    assert plan(model, markers, tools=TOOLS, tool_choice="none").constraint is None


def test_a_harmony_call_may_have_any_of_its_headers_and_no_spaces():
    texts = [Harmony.call("get", {"city": "Paris"}, variant) for variant in range(4)]
    texts.append(texts[0].replace('": "', '":"'))
    for choice in ("auto", "required"):
        assert all(accepted(Harmony, texts, tools=TOOLS, tool_choice=choice))


@each_model
@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["lenient", "strict"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_every_call_that_is_allowed_parses_and_fits_its_schema(model, tools, choice):
    words, constraint = vocab(), StructuredOutputsParams(json=PERSON)
    made = plan(model, tools=tools, tool_choice=choice, constraint=constraint)
    grammar = words.grammar(made.constraint)
    for seed in range(8):
        output = words.walk(grammar, Random(seed), 2000, phrases=[model.end])
        reply = made.parser().parse(words.decode(output, keep=made.keep_token_ids))
        if reply.tool_calls or choice == "required":
            check_calls(reply)
        else:
            jsonschema.validate(json.loads(reply.content), PERSON)


@each_model
def test_thinking_and_text_are_not_masked(model):
    words, made = vocab(), plan(model, tools=TOOLS)
    grammar = words.grammar(made.constraint)
    free = [t for t in Random(0).sample(range(words.size), 60) if t not in made.keep_token_ids]
    for start in (model.thought, joined(model, model.thought, model.answer)):
        for length in range(len(free)):
            assert grammar.allowed(words.encode(start) + free[:length]) is None


@each_model
def test_a_budget_bounds_the_only_thought(model):
    budget = plan(model, thinking_tokens=9).thinking_budget
    assert (budget.tokens, [budget.closing]) == (9, vocab().encode(model.end))
    assert budget.opening in vocab().encode(model.thought)[:3]
    assert budget.opening not in vocab().encode(model.answer)
    texts = [joined(model, model.thought, second) for second in (model.answer, model.thought)]
    assert accepted(model, texts, thinking_tokens=9) == [1, 0]

    assert plan(model, effort="none").thinking_budget.tokens == 0
    assert plan(model, effort="low").thinking_budget is None
    with pytest.raises(InvalidRequest, match="thinking_token_budget cannot bound"):
        plan(model, markers=False, thinking_tokens=9)


@each_model
@pytest.mark.parametrize("stop", ["e", "<", "sky"])
def test_stops_apply_to_the_answer_alone(model, stop):
    made = plan(model)
    thought = model.thought + "The sky <"
    for header in (
        joined(model, thought, model.answer),
        joined(model, thought, thought, model.answer),
        thought + START + model.answer,
        thought + model.end,
        model.answer,
        "",
    ):
        text = said(f"{header}A blue sky <", reasoning=made.reasoning, stop=stop).text
        assert text == header + "A blue sky <".partition(stop)[0]


@each_model
def test_stops_pass_over_thinking_that_follows_text(model):
    before = joined(model, model.aside + "Wait.", model.thought + "The sky", model.answer)
    text = said(f"{before}A sky", reasoning=plan(model).reasoning, stop=["sky", "assistant"]).text
    assert text == f"{before}A "


@pytest.mark.parametrize(
    ("model", "flag", "name"),
    [
        (Harmony, "tool_call_parser", "gpt-oss"),
        (Harmony, "reasoning_parser", "gpt-oss"),
        (Harmony, "reasoning_parser", "openai_gptoss"),
        (Muse, "tool_call_parser", "muse"),
        (Muse, "reasoning_parser", "muse_glimmer"),
    ],
)
def test_either_flag_names_the_whole_format(model, flag, name):
    reading = ReplyFormat(NO_TOKENS, "", **{flag: name}).plan("", TOOLS).parser()
    reply = reading.parse(joined(model, model.thought + "a", model.call("now", {})))
    assert summary(reply) == ("a", "", [("now", "{}")])
    with pytest.raises(ConfigError, match="must agree"):
        ReplyFormat(NO_TOKENS, model.template, **{flag: "mistral"})
