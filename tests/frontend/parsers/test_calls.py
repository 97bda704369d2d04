"""What the grammar of a call lets its arguments be."""

import asyncio
import json
import re
import threading
import tracemalloc
from random import Random

import jsonschema
import pytest

from surefoot.frontend.parsers import ReplyFormat, Tool
from surefoot.frontend.requests.cancellation import run_cancellable
from tests.frontend.parsers.spellings import BARE, JSON_FORMATS, SPELLINGS, TEMPLATES, as_xml, dump
from tests.frontend.structured.support import Vocab, closed, random_schema, vocab

# Each of the other formats writes arguments as one of these does.
DIALECTS = ["hermes", "qwen3_coder", "pythonic", "glm47", "minimax_m2", "gemma4"]
PHRASES = {  # What ends a bare value, which a random model would never hit upon.
    "qwen3_coder": ["\n</parameter>", "\n</function>"],
    "glm47": ["</arg_value>"],
    "minimax_m2": ["</parameter>"],
    "gemma4": ['<|"|>'],
}


class Calls:
    def __init__(self, name, *tools, choice="auto"):
        self.name = name
        self.plan = ReplyFormat(vocab(), TEMPLATES[name]).plan("", tools, choice, False)
        self.grammar = vocab().grammar(self.plan.constraint)

    def allow(self, arguments, tool="f"):
        return vocab().accepts(self.grammar, SPELLINGS[self.name]([(tool, arguments)]))

    def walk(self, random):
        """The arguments of a random call."""
        output = vocab().walk(self.grammar, random, 3000, phrases=PHRASES.get(self.name, ()))
        reply = self.plan.parser().parse(vocab().decode(output, keep=self.plan.keep_token_ids))
        assert not reply.content
        [call] = reply.tool_calls
        return call.arguments


def random_parameters(random):
    values = [random_schema(random, depth=1) for _ in range(3)]
    point = closed({"x": {"enum": [0, 1]}, "y": {"type": "boolean"}})
    properties = dict(zip(["a", "b_2", "-c"], values, strict=True))
    return closed(properties, ["b_2"]) | {"$defs": {"point": point}}


def shuffled(value, random):
    if isinstance(value, dict):
        return {key: shuffled(value[key], random) for key in random.sample(list(value), len(value))}
    return [shuffled(item, random) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("case", range(40))
def test_every_call_that_is_allowed_fits_the_schema(case):
    random, name = Random(case), DIALECTS[case % len(DIALECTS)]
    schema = random_parameters(random)
    arguments = json.loads(Calls(name, Tool("f", schema), choice="required").walk(random))
    for error in jsonschema.Draft202012Validator(schema).iter_errors(arguments):
        # Bare text is held to no pattern, nor to a length if it may be something else as well.
        assert name in BARE and error.validator in ("pattern", "anyOf"), error


@pytest.mark.parametrize("case", range(40))
def test_every_call_that_fits_the_schema_is_allowed_with_its_keys_in_any_order(case):
    random, name = Random(case), DIALECTS[case % len(DIALECTS)]
    schema = random_parameters(random)
    arguments = json.loads(vocab().decode(vocab().walk(vocab().grammar(json=schema), random)))
    arguments = shuffled(arguments, random)
    if name == "pythonic":  # Strings that a schema restricts are in double quotes.
        keywords = (f"{key}={dump(value)}" for key, value in arguments.items())
        text = f"[f({', '.join(keywords)})]"
    else:
        text = SPELLINGS[name]([("f", arguments)])
    assert vocab().accepts(Calls(name, Tool("f", schema)).grammar, text)


@pytest.mark.parametrize("case", range(3 * len(SPELLINGS)))
def test_every_call_in_free_text_is_whole_and_fits_its_schema(case):
    """The model strings together pieces of calls, right and wrong, as far as it is allowed to."""
    random, name = Random(case), list(SPELLINGS)[case % len(SPELLINGS)]
    words = vocab(markers=case % 2 == 0 and name != "mistral_list")
    schemas = {"f": closed({"s": {"type": "string"}, "n": {"enum": [1, [2]]}}), "g": closed({})}
    tools = [Tool(*each, strict=case % 5 == 4 and name in JSON_FORMATS) for each in schemas.items()]
    plan = ReplyFormat(words, f"{TEMPLATES[name]} <think>").plan("", tools)
    grammar = words.grammar(plan.constraint)
    samples = [("f", {"s": "a", "n": 1}), ("g", {}), ("f", {"n": 3}), ("h", {"s": 1})]
    whole = [SPELLINGS[name](calls) for calls in (samples[:1], samples[1:3], samples[3:])]
    pieces = re.findall(r"</?\w+[>=]|\[[A-Z_]+\]|\w+|.", "".join(whole), re.DOTALL)
    pieces += ["<think>", "</think>", "<|python_tag|>", "<|python_start|>", "<|python_end|>", "\\"]
    calls = []
    for attempt in range(6):
        parts = [random.choice(whole if random.random() < 0.3 else pieces) for _ in range(10)]
        parts = [part[: random.choice([None, random.randint(1, 60)])] for part in parts]
        output = words.follow(grammar, "".join(parts) if attempt else whole[0], whole[:2] * 2)
        text = words.decode(output or [], keep=plan.keep_token_ids)
        for call in plan.parser().parse(text).tool_calls:
            assert call.name in schemas, text
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])
            calls.append(call)
    assert calls


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_valid_call_may_come_in_any_tokens(name):
    words = vocab(markers=name != "mistral_list")
    tool = Tool("f", closed({"city": {"type": "string", "minLength": 2}, "sunny": {"const": True}}))
    grammar = words.grammar(ReplyFormat(words, TEMPLATES[name]).plan("", [tool]).constraint)
    text = SPELLINGS[name]([("f", {"city": "Paris", "sunny": True})] * 2)
    for tokens in (words.encode(text), [words.encode(character)[0] for character in text]):
        for length, token in enumerate(tokens):
            grammar.forced(tokens[:length])
            assert token in words.options(grammar, tokens[:length])


def test_a_token_cannot_run_past_a_trigger_into_an_invalid_call():
    words = Vocab(markers=False, more_tokens=["call>x", 'll>\n{"'])
    plan = ReplyFormat(words, TEMPLATES["hermes"]).plan("", [Tool("f")])
    grammar = words.grammar(plan.constraint)
    [wrong], [right] = words.encode("call>x"), words.encode('ll>\n{"')
    assert wrong in words.options(grammar, words.encode("A "))
    assert wrong not in words.options(grammar, words.encode("A <tool_"))
    assert right in words.options(grammar, words.encode("A <tool_ca"))


@pytest.mark.parametrize(
    ("spelt", "is_allowed"),
    [(r"\u00e9\/", True), (r"\ud83d\ude42a", True), (r"\ud83d\ude42", False), (r"a\ud83d", False)],
)
def test_a_string_may_hold_any_escape_of_a_whole_character(spelt, is_allowed):
    calls = Calls("hermes", Tool("f", closed({"a": {"type": "string", "minLength": 2}})))
    text = SPELLINGS["hermes"]([("f", {"a": "§"})]).replace("§", spelt)
    assert vocab().accepts(calls.grammar, text) == is_allowed


@pytest.mark.parametrize("name", DIALECTS)
def test_keys_are_required_and_typed_though_some_keywords_cannot_be_enforced(name):
    properties = {
        "tags": {
            "type": "array",
            "items": {"type": "integer"},
            "uniqueItems": True,
            "contains": {},
        },
        "n": {"type": "integer", "not": {"const": 1}, "maximum": 9},
        "text": {"type": "string", "pattern": "(?=a)", "format": "wibble"},
    }
    tool = Tool("f", {"properties": properties, "required": ["n"], "if": {}})
    for choice in ("auto", "required"):
        calls = Calls(name, tool, choice=choice)
        assert calls.allow({"text": "b", "more": [{"k": None}], "tags": [1, 2], "n": 2})
        for wrong in ({}, {"text": "b"}, {"n": 10}, {"n": "a"}, {"n": 2, "tags": ["a"]}):
            assert not calls.allow(wrong)


@pytest.mark.parametrize("case", range(12))
def test_no_schema_is_refused_unless_it_is_strict(case, caplog):
    random = Random(case)
    keywords = ["type", "enum", "const", "items", "prefixItems", "minItems", "maxItems", "required"]
    keywords += ["additionalProperties", "anyOf", "oneOf", "allOf", "$ref", "pattern", "format"]
    keywords += ["minLength", "maxLength", "minimum", "maximum", "multipleOf", "nullable"]
    atoms = [None, True, False, -1, 0, 2, 1.5, 10**30, "", "(", "é", "#", "#/properties/a", "#/0/x"]
    atoms += ["string", "array", "object", "integer", "date"]

    def anything(depth):
        kind = random.random() * depth
        if kind < 0.7:
            return random.choice(atoms)
        if kind < 1.2:
            return [anything(depth - 1) for _ in range(random.randint(0, 3))]
        return schema(depth - 1)

    def schema(depth):
        properties = {key: anything(depth) for key in random.sample(["a", "b", "c d", ""], 2)}
        named = {keyword: anything(depth) for keyword in random.sample(keywords, 4)}
        return named | {"properties": random.choice([properties, properties, anything(1)])}

    tools = [Tool(f"f{index}", schema(4)) for index in range(4)]
    Calls(DIALECTS[case % len(DIALECTS)], *tools)
    assert not caplog.records


@pytest.mark.parametrize("name", ["hermes", "llama"])
def test_tools_too_large_for_a_grammar_are_still_called_by_name(name, caplog):
    huge = Tool("huge", closed({"a": {"enum": ["a" * 10**6]}}))
    calls = Calls(name, huge, Tool("f", closed({"n": {"type": "integer"}}), strict=True))
    assert calls.allow({"any": 1}, "huge") and calls.allow({"n": 1}) and not calls.allow({"n": "a"})
    assert "names only" in caplog.text


@pytest.mark.parametrize("name", DIALECTS)
def test_a_huge_bound_costs_a_tool_none_of_its_other_rules(name):
    text = {"type": "string", "minLength": 1, "maxLength": 2**19}
    calls = Calls(name, Tool("f", closed({"text": text})))
    assert calls.allow({"text": "a"}) and not calls.allow({"text": ""}) and not calls.allow({})


def test_tools_too_much_for_the_lexer_are_still_called_by_name(caplog):
    def tool(least):
        lengths = ({"type": "string", "minLength": least, "maxLength": n} for n in range(200, 256))
        return Tool(f"f{least}", closed({f"k{i}": each for i, each in enumerate(lengths)}))

    assert Calls("qwen3_coder", *map(tool, range(190, 200))).allow({"any": 1}, "f190")
    assert "names only" in caplog.text


def test_a_large_value_with_many_references_is_not_copied_for_each():
    properties = {f"k{index}": {"$ref": "#/$defs/large", "type": "string"} for index in range(400)}
    tool = Tool("f", closed(properties) | {"$defs": {"large": {"const": "x" * 10**6}}})
    form = ReplyFormat(vocab(), TEMPLATES["hermes"])
    tracemalloc.start()
    try:
        form.plan("", [tool])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50 * 10**6


def test_no_more_tools_are_read_once_the_client_has_left():
    began, left, read = threading.Event(), threading.Event(), set()

    class Schema(dict):
        def items(self):
            read.add(self["title"])
            began.set()
            assert left.wait(30)
            return super().items()

    async def ask_and_leave():
        form = ReplyFormat(vocab(), TEMPLATES["hermes"])
        tools = [Tool(name, Schema(title=name)) for name in "abc"]
        request = asyncio.create_task(run_cancellable(lambda: form.plan("", tools)))
        await asyncio.to_thread(began.wait, 30)
        request.cancel()
        await asyncio.wait([request])
        left.set()

    asyncio.run(ask_and_leave())  # This also waits for the thread.
    assert read == {"a"}


def test_a_recursive_schema_and_one_with_many_keys():
    tree = closed({"kids": {"type": "array", "items": {"$ref": "#"}}})
    wide = closed({f"k{index}": {"type": "integer"} for index in range(100)}, ["k99"])
    calls = Calls("hermes", Tool("f", tree), Tool("wide", wide))
    assert calls.allow({"kids": [{"kids": []}]}) and not calls.allow({"kids": [{}]})
    assert calls.allow({"k98": 1, "k0": 1, "k99": 1}, "wide") and not calls.allow({"k0": 1}, "wide")


def test_qwen3_coder_may_leave_out_a_tag_but_no_required_parameter():
    calls = Calls("qwen3_coder", Tool("f", closed({key: {"type": "string"} for key in "ab"})))
    whole = as_xml("f", {"a": "<x>\n</function>\n  </parameter>\n</x>", "b": ""})
    for text in (whole, whole.replace("\n</parameter>", "")):
        assert vocab().accepts(calls.grammar, text)
    partial = as_xml("f", {"a": "x"})
    for text in (partial, partial.replace("\n</parameter>", "")):
        assert not vocab().accepts(calls.grammar, text)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_gemma_4_spells_odd_keys_and_constants(choice):
    constants = [{"k": ["a", None]}, "", "b"]
    schema = closed({"a b": {"enum": constants}, "s": {"type": "string"}}, ["a b"])
    calls = Calls("gemma4", Tool("f", schema), choice=choice)
    assert all(calls.allow({"a b": each, "s": '<|"\n}'}) for each in constants)
    assert not calls.allow({"a b": "c"}) and not calls.allow({"a b": "b", "s": 'a<|"|>b'})

    quoted = {"a:b": '<|"|>'}
    schema = closed({key: {"const": value} for key, value in quoted.items()})
    assert (
        json.loads(Calls("gemma4", Tool("f", schema), choice="required").walk(Random(0))) == quoted
    )


EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?  // No recursion.
edit: "file " name LF line* -> an_edit
name: /(.+)/
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
LISTS = r"""
?start: "(" [start ("," start)*] ")" | ESCAPED_STRING | NUMBER | "a".."c" | "x\\"i
%import common (ESCAPED_STRING, NUMBER)
%import common.WS -> SPACE
%ignore SPACE
"""


@pytest.mark.parametrize("name", DIALECTS)
@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad"),
    [
        (None, "", ['a\n"\\'], []),
        ("regex", r'^\d\s"[^a]\\.$', ['1\n""\\é', '1 "\t\\\\'], ['1 "a\\b', '1 "b\\\n']),
        ("regex", r"(?s:.)./(?i)a\W", ["\nb/A\n"], ["\n\n/a\n"]),
        (
            "lark",
            EDITS,
            ['BEGIN\nfile "a"\n+\\n\t\n-\nEND'],
            ["BEGIN\nEND", "BEGIN\nfile a\nb\nEND"],
        ),
        ("lark", LISTS, ['(1.5,\n("a\\"", b), X\\)'], ["(1", '"a']),
    ],
)
def test_a_free_text_tool_is_held_to_its_grammar(name, syntax, definition, good, bad):
    calls = Calls(name, Tool.free_text("f", syntax, definition))
    for text in good + bad:
        spelt = SPELLINGS[name]([("f", {"input": text})])
        if syntax and name != "hermes":
            arguments = json.dumps({"input": text}, ensure_ascii=False)
            spelt = {
                "qwen3_coder": f"<tool_call>\n<function=f>\n{arguments}\n</function>\n</tool_call>",
                "pythonic": f"[f(**{arguments})]",
                "glm47": f"<tool_call>f{arguments}</tool_call>",
                "minimax_m2": SPELLINGS["minimax_m2"]([("f", {})]).replace(
                    "</invoke>", f"{arguments}\n</invoke>"
                ),
                "gemma4": f"<|tool_call>call:f{arguments}<tool_call|>",
            }[name]
        assert vocab().accepts(calls.grammar, spelt) == (text in good)
        [call] = calls.plan.parser().parse(spelt).tool_calls
        assert (call.arguments, call.free_text) == (text, True)


@pytest.mark.parametrize("case", range(10))
def test_every_input_that_is_allowed_matches_the_regex(case):
    random = Random(case)
    atoms = [".", r"\n", '"', r"\\", "[^a]", r"[\t-\r]", "[ -~]", "(a|\\x01)", "(?s:.)", "/", r"\."]
    pattern = "".join(atom + random.choice(["", "?", "{2}"]) for atom in random.sample(atoms, 5))
    calls = Calls("hermes", Tool.free_text("f", "regex", pattern), choice="required")
    assert re.fullmatch(pattern, calls.walk(random))
