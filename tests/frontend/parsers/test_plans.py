"""Whatever a plan's constraint lets a model write, the plan's parser reads as was asked."""

import json
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from random import Random

import jsonschema
import pytest

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.parsers import ReplyFormat, Tool
from surefoot.frontend.structured import StructuredOutputsParams
from tests.frontend.parsers.spellings import JSON_FORMATS, SPELLINGS, TEMPLATES, deepseek_marker
from tests.frontend.structured.support import closed, vocab

CITY = {"$defs": {"city": {"enum": ["Paris", "</tool_call>"]}}}
TOOLS = [
    Tool("get", closed({"city": {"$ref": "#/$defs/city"}}) | CITY),
    Tool("get_count", closed({"n": {"type": "integer", "minimum": 0, "maximum": 99}})),
    Tool("now"),
]
STRICT = [Tool(tool.name, tool.parameters, strict=True) for tool in TOOLS]
PERSON = closed({"name": {"type": "string", "maxLength": 5}, "age": {"enum": [1, 2]}})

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
@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
@pytest.mark.parametrize(
    ("choice", "parallel"), [("required", True), ("required", False), (Tool("get"), True)]
)
def test_a_demanded_call_is_made(markers, template, choice, parallel):
    plan = ReplyFormat(vocab(markers), template).plan("", TOOLS, choice, parallel)
    made = list(replies(vocab(markers), plan, 25))
    for reply in made:
        check_calls(reply)
    names = {call.name for reply in made for call in reply.tool_calls}
    assert names == ({"get", "get_count", "now"} if choice == "required" else {"get"})
    several = max(len(reply.tool_calls) for reply in made) > 1
    assert several == (parallel and choice == "required")


@either_vocabulary
@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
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
@pytest.mark.parametrize("name", TEMPLATES)
def test_what_the_model_may_choose(markers, name):
    words, spell = vocab(markers), SPELLINGS[name]
    if markers and name == "mistral_list":  # A vocabulary with [ARGS] means the newer form.
        spell = SPELLINGS["mistral"]
    good, bad = ("get_count", {"n": 1}), ("get_count", {"n": 100})
    texts = ["Hi <", '{"name": "Ada"}', spell([good]), spell([good, good]), spell([bad])]

    def accepted(texts, tools, constrain=True, **options):
        form = ReplyFormat(words, TEMPLATES[name], constrain_tool_calls=constrain)
        grammar = words.grammar(form.plan("", tools, **options).constraint)
        return [int(words.accepts(grammar, text)) for text in texts]

    assert accepted(texts, TOOLS) == [1, 1, 1, 1, 0]
    assert accepted([f"{spell([good])} Done.", spell([good, bad])], TOOLS) == [1, 0]
    assert accepted(texts, TOOLS, parallel_tool_calls=False) == [1, 1, 1, 0, 0]
    assert accepted(texts, TOOLS, False, parallel_tool_calls=False) == [1, 1, 1, 0, 1]
    constraint = StructuredOutputsParams(json=PERSON)
    person = '{"name": "now", "age": 1}'
    assert accepted([*texts, person], TOOLS, constraint=constraint) == [0, 0, 1, 1, 0, 1]
    if name in JSON_FORMATS:
        assert accepted(texts, STRICT, constrain=False) == [1, 1, 1, 1, 0]
    form = ReplyFormat(words, TEMPLATES[name], constrain_tool_calls=False)
    assert form.plan("", TOOLS).constraint is None


@either_vocabulary
@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["lenient", "strict"])
@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("hermes", "So: <tool_call>"),
        ("qwen3_coder", "<think>a</think><tool_call>"),
        ("qwen3_coder", "So:\n<function="),
        ("llama", "So: <|python_tag|>"),
        ("llama", '{\n "type": "function", "name":"get"'),
        ("mistral", "[TOOL_CALLS]"),
        ("mistral_list", "So: [TOOL_CALLS]"),
        ("pythonic", "<|python_start|>"),
        ("pythonic", "<think>a</think>\n\n[get("),
        ("lfm2", "So: <|tool_call_start|>"),
        ("nemotron_json", "<think>a</think>\n\n<TOOLCALL>"),
        ("granite", "<|tool_call|>"),
        ("granite", "<tool_call>"),
        ("glm45", "\n<think>a</think>\n<tool_call>"),
        ("glm47", "So: <tool_call>"),
        ("minimax_m2", "So:\n<minimax:tool_call>"),
        ("deepseek_v3", f"<think>a</think>So:{deepseek_marker('calls begin')}"),
        ("deepseek_v31", deepseek_marker("calls begin")),
        ("gemma4", "So: <|tool_call>"),
        ("unknown", ' {"name": "get"'),
    ],
)
def test_a_call_that_was_opened_parses(markers, tools, name, opening):
    words = vocab(markers)
    form = ReplyFormat(words, f"{TEMPLATES[name]} <think>")
    plan = form.plan("", tools, parallel_tool_calls=False)
    grammar = words.grammar(plan.constraint)
    for seed in range(4):
        output = words.walk(grammar, Random(seed), start=opening)
        reply = plan.parser().parse(words.decode(output, keep=plan.keep_token_ids))
        check_calls(replace(reply, content=reply.content.removeprefix("So:")))


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("prompt", ["", "<think>"])
def test_free_text_is_not_masked(name, prompt):
    """Not even its special tokens, its broken characters, or the markers in its thinking."""
    words, random = vocab(), Random(0)
    plan = ReplyFormat(words, f"{TEMPLATES[name]} <think>").plan(prompt, TOOLS)
    grammar = words.grammar(plan.constraint)
    barred = words.encode("</think>") if prompt else plan.keep_token_ids
    output = [
        token for token in random.sample(range(words.size), words.size) if token not in barred
    ]
    for length in range(len(output) + 1):
        assert words.options(grammar, output[:length]) == list(range(words.size))
        assert not grammar.forced(output[:length]) and not grammar.complete(output[:length])


@either_vocabulary
@pytest.mark.parametrize(("opening", "closing"), [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({"constraint": StructuredOutputsParams(json=PERSON)}, '{"name": "Ada", "age": 1}'),
        ({"constraint": StructuredOutputsParams(regex="[a-z]+")}, "yes"),
        ({"constraint": StructuredOutputsParams(grammar='root ::= "1" | "2"')}, "2"),
        ({"tools": TOOLS, "tool_choice": "required"}, SPELLINGS["hermes"]([("now", {})])),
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


def test_a_grammar_is_built_once_for_the_same_request():
    form = ReplyFormat(vocab(), TEMPLATES["hermes"])
    first = form.plan("One", TOOLS).constraint
    assert form.plan("Two", deepcopy(TOOLS)).constraint is first
    others = [form.plan("", STRICT), form.plan("", TOOLS[1:]), form.plan("", TOOLS, "required")]
    assert first not in [plan.constraint for plan in others]


def test_an_effort_bounds_the_thinking_unless_the_template_reads_it(caplog):
    def budget(template, markers=True, prompt="", **options):
        plan = ReplyFormat(vocab(markers), template).plan(prompt, **options)
        return plan.thinking_budget and plan.thinking_budget.tokens

    assert [budget("<think>", effort=e) for e in ("none", "low", "high")] == [0, 2048, None]
    assert budget("<think>", effort="low", thinking_tokens=5000) == 2048
    assert budget("<think> reasoning_effort", effort="low") is None
    assert budget("<think>", prompt="<think></think>", thinking_tokens=5) is None
    with pytest.raises(InvalidRequest, match="thinking_token_budget cannot bound"):
        budget("<think>", markers=False, thinking_tokens=5)
    assert not caplog.records
    assert budget("<think>", markers=False, effort="low") is None
    assert "no single tokens" in caplog.text
    assert budget("", effort="low") is None
    assert "none to bound" in caplog.text


def test_lfm2_is_known_by_its_tokens_if_its_template_never_shows_a_call():
    def calls(words):
        plan = ReplyFormat(words, "List of tools: {{ tools }}").plan("", TOOLS)
        return len(plan.parser().parse(SPELLINGS["lfm2"]([("now", {})])).tool_calls)

    assert (calls(vocab()), calls(vocab(markers=False))) == (1, 0)


def test_a_distillation_without_deepseeks_markers_calls_in_plain_json():
    def calls(words, name):
        plan = ReplyFormat(words, deepseek_marker("calls begin")).plan("", TOOLS)
        return len(plan.parser().parse(SPELLINGS[name]([("now", {})])).tool_calls)

    assert calls(vocab(), "deepseek_v31") == calls(vocab(markers=False), "unknown") == 1


@pytest.mark.parametrize(("named", "written"), [("glm45", "glm47"), ("glm47", "glm45")])
def test_either_name_for_glm_gives_the_templates_spelling(named, written):
    plan = ReplyFormat(vocab(), TEMPLATES[written], named).plan("", TOOLS, "required")
    call = SPELLINGS[written]([("get", {"city": "Paris"})])
    assert vocab().accepts(vocab().grammar(plan.constraint), call)


@pytest.mark.parametrize("name", ["nemotron_v3", "nemotron_3", "glm47", "minimax-append-think"])
def test_the_thinking_may_be_named(name):
    plan = ReplyFormat(vocab(), "", reasoning_parser=name).plan("<think>\n")
    reply = plan.parser().parse("a\n</think>\nb")
    assert (reply.reasoning, reply.content) == ("a", "b")


def test_a_template_that_leaves_tools_out_is_reported_once(caplog):
    blind, seeing = (ReplyFormat(vocab(), template, "hermes") for template in ("", "{{ tools }}"))
    for form in (blind, blind, seeing):
        form.plan("", TOOLS)
    assert ["leaves tools out" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("options", "cause", "param"),
    [
        ({"tool_choice": "required"}, "no tools", "tool_choice"),
        ({"tools": TOOLS, "tool_choice": Tool("fly")}, "'fly'", "tool_choice"),
        ({"tools": [Tool("f", reduce(lambda a, _: {"not": a}, range(10**5)))]}, "deeply", "tools"),
        ({"tools": TOOLS * 400}, "at most", "tools"),
        (
            {"tools": [*TOOLS, Tool("odd", {"type": "wibble"}, strict=True)]},
            "'odd'.*wibble",
            "tools",
        ),
        ({"tools": [Tool.free_text("odd", "lark", "start: wibble")]}, "'odd'.*wibble", "tools"),
        ({"tools": [Tool.free_text("odd", "lark", "start: %json {}")]}, "'odd'.*%json", "tools"),
        ({"tools": [Tool.free_text("odd", "regex", "(")]}, "'odd'.*unclosed", "tools"),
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
