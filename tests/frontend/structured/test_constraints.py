import json
import socket
import subprocess
import sys
from typing import Annotated, Literal

import pydantic
import pytest

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.structured import StructuredOutputsParams, compile_grammar, limits
from tests.frontend.structured.support import closed, vocab


def tags(begin, trigger, end):
    structure = {"begin": begin, "schema": closed({"n": {"type": "integer"}}), "end": end}
    return {"type": "structural_tag", "structures": [structure], "triggers": [trigger]}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Owner(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


class Leaf(pydantic.BaseModel):
    kind: Literal[1] = 1


class Tree(pydantic.BaseModel):
    kind: Literal[2] = 2
    kids: "list[Annotated[Leaf | Tree, pydantic.Field(discriminator='kind')]]"


def one_of(*branches):
    references = [{"$ref": f"#/$defs/{index}"} for index in range(len(branches))]
    return {"oneOf": references, "$defs": dict(zip("0123", branches, strict=False))}


LANGUAGES = [
    (
        {"json": Tree.model_json_schema()},
        ['{"kind": 2, "kids": [{"kind": 1}, {"kind": 2, "kids": []}]}'],
        ['{"kind": 2, "kids": [{}]}', '{"kind": 2, "kids": [{"kind": 2}]}'],
    ),
    (
        {"json": one_of({"type": "string"}, {"enum": [1, 2]}, {"enum": [3, None]})},
        ['"a"', "2", "null"],
        ["4"],
    ),
    ({"json": '{"type": "integer"}'}, ["-12"], ["1.5", " 1", ""]),
    ({"json": {}}, ["[1, null]", '"a"'], ["[1,  2]", "a"]),
    (
        {"json_object": True},
        ['{\n  "a":[1]\n}', "{}"],
        ["[]", "{\n\n}", "{} ", "{\n" + " " * 41 + "}"],
    ),
    (
        {"json": {"type": "array", "x-guidance": {"whitespace_flexible": False}}},
        ["[1,2]"],
        ["[1, 2]"],
    ),
    (
        {"json": Owner.model_json_schema()},
        ['{"pet": {"kind": "dog", "friend": {"kind": "dog"}}}'],
        ['{"pet": {"kind": "cow"}}'],
    ),
    ({"regex": r"^\d+/[a-z]+s$"}, ["12/cats"], ["12/cat", "/s"]),
    ({"regex": "a\nb|"}, ["a\nb", ""], ["a"]),
    ({"regex": ""}, [""], ["a"]),
    ({"choice": ["no", "not", 'a "b"\\', "🙂", ""]}, ["no", "not", 'a "b"\\', "🙂", ""], ["n"]),
    ({"grammar": 'start: "(" start ")" | "x"'}, ["((x))"], ["(x"]),
    ({"grammar": 'root ::= "(" root ")" | "root"'}, ["((root))"], ["(root"]),
    ({"grammar": '# Plurals\nroot ::= start "s"\nstart ::= [a-z]+'}, ["cats", "ss"], ["cat"]),
    (
        {"structural_tag": tags("<function=f>", "<function=", "</function>")},
        ["a < b", 'so <function=f>{"n": 1}</function> and <function=f>{"n": 2}</function>.'],
        ["<function=g>", '<function=f>{"n": "1"}</function>'],
    ),
    (
        {"structural_tag": json.dumps(tags("<tool_call>\n", "<tool", "</tool_call>"))},
        ['so <tool_call>\n{"n": 1}</tool_call>!'],
        ["<tool_call>\n{}</tool_call>"],
    ),
]


@pytest.mark.parametrize(("fields", "good", "bad"), LANGUAGES)
def test_a_constraint_allows_its_language(fields, good, bad):
    grammar = vocab().grammar(**fields)
    assert [text for text in good + bad if vocab().accepts(grammar, text)] == good


@pytest.mark.parametrize("fields", [{}, {"json_object": False}, {"regex": "a", "choice": ["a"]}])
def test_exactly_one_constraint_is_needed(fields):
    with pytest.raises(InvalidRequest, match="exactly one"):
        StructuredOutputsParams(**fields)


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth - 1):
        schema = {"type": "array", "items": schema}
    return schema


def chain_of_references(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length - 1)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length - 1): {"type": "null"}}}


def chain_of_rules(length):
    links = [f"a{i}: {'(' * 25}a{i + 1}{')' * 25}" for i in range(length - 2)]
    return "\n".join(["start: a0", *links, f'a{length - 2}: "null"'])


DEEP = "(" * 10_000 + "a" + ")" * 10_000
REFUSALS = {
    "Invalid type: wibble": {"json": {"type": "wibble"}},
    "uniqueItems": {"json": {"type": "array", "uniqueItems": True}},
    "oneOf": {"json": one_of({"type": "integer"}, {"type": "number"})},
    "oneOf constraints": {"json": one_of(*(closed({"k": {"const": k}}, []) for k in "ab"))},
    "Unsatisfiable": {"json": {"type": "integer", "minimum": 2, "maximum": 1}},
    "not valid JSON": {"json": "{"},
    "not JSON": {"json": {"maximum": float("nan")}},
    "must be an object": {"json": "[]"},
    "take an object": {"json": 7},
    "/nowhere": {"json": {"$ref": "#/nowhere"}},
    "lone surrogate": {"json": {"const": "\ud83c"}},
    "holds a lone": {"regex": "\ud83c"},
    "100 levels": {"json": nested(10_000)},
    "levels of nesting": {"json": '{"items":' * 10_000 + "{}" + "}" * 10_000},
    "characters in a pattern": {"json": {"type": "string", "pattern": DEEP}},
    "nest": {"json": {"type": "string", "pattern": DEEP[8_000:-8_000]}},
    "10,000 characters": {"regex": DEEP},
    "1,000,000 characters": {"json": {"const": "a" * 10**6}},
    "properties in one object": {"json": closed({str(i): {} for i in range(501)})},
    "references": {"json": chain_of_references(limits.MAX_REFERENCES + 1)},
    "unclosed": {"regex": "(a"},
    "look-around": {"regex": "(?=a)a"},
    "one or more strings": {"choice": []},
    "must be a string": {"choice": ["a", 1]},
    "missing": {"grammar": "start: missing"},
    "no rule named root": {"grammar": 'a ::= "a"'},
    "not valid GBNF": {"grammar": 'root ::= "a'},
    "grammar has more than 100 levels": {"grammar": f"root ::= {DEEP}"},
    "too deeply nested": {"grammar": f"start: {DEEP}"},
    "1,000 rules": {"grammar": chain_of_rules(limits.MAX_RULES + 1)},
    "grammar's JSON": {"grammar": f"start: %json {json.dumps(nested(110))}"},
    "format field": {"structural_tag": {"type": "structural_tag", "format": {}}},
    "No trigger": {"structural_tag": tags("<a>", "<b", "")},
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_is_short_and_names_its_cause(cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        compile_grammar(StructuredOutputsParams(**REFUSALS[cause]))
    assert len(str(refusal.value)) < 1000
    assert refusal.value.param == "structured_outputs"


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"json": nested(limits.MAX_NESTING)}, "[[]]"),
        ({"json": chain_of_references(limits.MAX_REFERENCES)}, "null"),
        ({"grammar": chain_of_rules(limits.MAX_RULES)}, "null"),
    ],
)
def test_the_deepest_grammars_within_the_limits_work(fields, text):
    assert vocab().accepts(vocab().grammar(**fields), text)


def test_the_widest_object_within_the_limits_may_leave_out_any_property():
    properties = {f"p{index}": {"type": "string"} for index in range(limits.MAX_PROPERTIES)}
    grammar = vocab().grammar(json={"type": "object", "properties": properties})
    assert vocab().accepts(grammar, '{"p0": "a", "p499": "b"}')


def test_no_reference_is_fetched(tmp_path):
    file = tmp_path / "schema.json"
    file.write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for address in (file.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/schema"):
            with pytest.raises(InvalidRequest, match="schema"):
                compile_grammar(StructuredOutputsParams(json={"$ref": address}))
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_llguidance_is_imported_only_on_use():
    code = "import sys, surefoot.frontend.parsers; sys.exit('llguidance' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
