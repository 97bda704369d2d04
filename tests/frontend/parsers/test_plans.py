"""Whatever a plan's constraint lets a model write, the plan's parser reads as was asked."""

import json
from random import Random

import jsonschema
import pytest

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.parsers import ReplyFormat, Tool
from surefoot.frontend.structured import StructuredOutputsParams
from tests.frontend.structured.support import closed, vocab

CITY = {"$defs": {"city": {"enum": ["Paris", "</tool_call>"]}}}
TOOLS = [
    Tool("get", closed({"city": {"$ref": "#/$defs/city"}}) | CITY),
    Tool("get_count", closed({"n": {"type": "integer", "minimum": 0, "maximum": 99}})),
    Tool("now"),
]
STRICT = [Tool(tool.name, tool.parameters, strict=True) for tool in TOOLS]
PERSON = closed({"name": {"type": "string", "maxLength": 5}, "age": {"enum": [1, 2]}})

# A template, how it writes a call to `now`, and what it puts before a second one.
FORMATS = {
    "hermes": ("<tool_call>", '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>', "\n"),
    "llama": ('ipython "parameters"', '{"name": "now", "parameters": {}}', "; "),
    "mistral": ("[TOOL_CALLS] [ARGS]", "[TOOL_CALLS]now[ARGS]{}", ""),
    "unknown": ("", '{"name": "now", "arguments": {}}', "; "),
}
TEMPLATES = [*(form[0] for form in FORMATS.values()), "[TOOL_CALLS]", "<function= <parameter="]
either_vocabulary = pytest.mark.parametrize("markers", [True, False], ids=["tokens", "spelt"])


def replies(words, plan, count=12):
    grammar = words.grammar(plan.constraint)
    for seed in range(count):
        output = words.walk(grammar, Random(seed))
        yield plan.parser().parse(words.decode(output, keep=plan.keep_token_ids))


def check_calls(reply):
    assert reply.tool_calls and not reply.content
    for call in reply.tool_calls:
        schema = {tool.name: tool.parameters for tool in TOOLS}[call.name]
        jsonschema.validate(json.loads(call.arguments), schema or {"const": {}})


@either_vocabulary
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    ("choice", "parallel"), [("required", True), ("required", False), (Tool("get"), True)]
)
def test_a_demanded_call_is_made(markers, template, choice, parallel):
    plan = ReplyFormat(vocab(markers), template).plan("", TOOLS, choice, parallel)
    made = list(replies(vocab(markers), plan, 40))
    for reply in made:
        check_calls(reply)
    names = {call.name for reply in made for call in reply.tool_calls}
    assert names == ({"get", "get_count", "now"} if choice == "required" else {"get"})
    several = max(len(reply.tool_calls) for reply in made) > 1
    assert several == (parallel and choice == "required")


@either_vocabulary
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_response_format_leaves_the_model_free_to_call(markers, template):
    constraint = StructuredOutputsParams(json=PERSON)
    plan = ReplyFormat(vocab(markers), template).plan("", STRICT, constraint=constraint)
    answered = False
    for reply in replies(vocab(markers), plan):
        if reply.tool_calls:
            check_calls(reply)
        else:
            answered = True
            jsonschema.validate(json.loads(reply.content), PERSON)
    assert answered


@either_vocabulary
@pytest.mark.parametrize("name", FORMATS)
def test_what_the_model_may_choose(markers, name):
    words, (template, call, separator) = vocab(markers), FORMATS[name]
    person = '{"name": "now", "age": 1}'
    texts = ["Hi <", '{"a": 1}', call, call + separator + call, call.replace("{}", '{"a": 1}')]

    def accepted(texts, *arguments, **options):
        plan = ReplyFormat(words, template).plan("", *arguments, **options)
        return [int(words.accepts(words.grammar(plan.constraint), text)) for text in texts]

    assert ReplyFormat(words, template).plan("", TOOLS).constraint is None
    assert accepted(texts, TOOLS, parallel_tool_calls=False) == [1, 1, 1, 0, 1]
    assert accepted(texts, STRICT) == [1, 1, 1, 1, 0]
    constraint = StructuredOutputsParams(json=PERSON)
    assert accepted([*texts, person], TOOLS, constraint=constraint) == [0, 0, 1, 1, 1, 1]


@either_vocabulary
@pytest.mark.parametrize(("opening", "closing"), [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({"constraint": StructuredOutputsParams(json=PERSON)}, '{"name": "Ada", "age": 1}'),
        ({"constraint": StructuredOutputsParams(regex="[a-z]+")}, "yes"),
        ({"constraint": StructuredOutputsParams(grammar='root ::= "1" | "2"')}, "2"),
        ({"tools": TOOLS, "tool_choice": "required"}, FORMATS["hermes"][1]),
    ],
)
def test_a_constraint_starts_where_the_thinking_ends(markers, opening, closing, options, answer):
    words = vocab(markers)
    form = ReplyFormat(words, f"<tool_call>{closing}")
    thought = f"\nHm, {{a}} < b.\n{closing}"
    texts = [opening + thought + "\n\n" + answer, thought + answer, answer, opening + thought + "?"]

    def accepted(prompt):
        grammar = words.grammar(form.plan(prompt, **options).constraint)
        return [int(words.accepts(grammar, text)) for text in texts]

    assert accepted("Assistant:") == [1, 0, 1, 0]
    assert accepted(f"Assistant:{opening}\n")[1:] == [1, 0, 0]
    assert accepted(f"Assistant:{opening}\n\n{closing}\n\n") == [0, 0, 1, 0]

    plan = form.plan("Assistant:", **options)
    reply = plan.parser().parse(words.decode(words.encode(texts[0]), keep=plan.keep_token_ids))
    assert reply.reasoning == "Hm, {a} < b."
    assert reply.tool_calls if "tools" in options else reply.content == answer


def test_an_effort_bounds_the_thinking_unless_the_template_reads_it(caplog):
    def budget(template, markers=True, prompt="", **options):
        plan = ReplyFormat(vocab(markers), template).plan(prompt, **options)
        return plan.thinking_budget and plan.thinking_budget.tokens

    assert [budget("<think>", effort=e) for e in ("none", "low", "high")] == [0, 2048, None]
    assert budget("<think>", effort="low", thinking_tokens=5000) == 2048
    assert budget("<think> reasoning_effort", effort="low") is None
    assert budget("<think>", prompt="<think></think>", thinking_tokens=5) is None
    with pytest.raises(InvalidRequest, match="reasoning_effort cannot bound"):
        budget("<think>", markers=False, effort="low")
    assert not caplog.records
    assert budget("", effort="low") is None
    assert "none to bound" in caplog.text


def test_a_template_that_leaves_tools_out_is_reported_once(caplog):
    blind, seeing = (ReplyFormat(vocab(), f"<tool_call>{more}") for more in ("", "{{ tools }}"))
    for form in (blind, blind, seeing):
        form.plan("", TOOLS)
    assert ["leaves tools out" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("options", "cause", "param"),
    [
        ({"tool_choice": "required"}, "no tools", "tool_choice"),
        ({"tools": TOOLS, "tool_choice": Tool("fly")}, "'fly'", "tool_choice"),
        ({"tools": TOOLS * 400}, "at most", "tools"),
        (
            {"tools": [*TOOLS, Tool("odd", {"type": "wibble"})], "tool_choice": "required"},
            "'odd'.*wibble",
            "tools",
        ),
        (
            {"tools": TOOLS, "constraint": StructuredOutputsParams(json={"type": "wibble"})},
            "wibble",
            "response_format",
        ),
    ],
)
def test_a_refusal_names_the_field(options, cause, param):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        ReplyFormat(vocab(), "<tool_call>").plan("", **options)
    assert refusal.value.param == param
