import functools
import itertools
import json
import re
import sys
from itertools import pairwise
from random import Random
from types import SimpleNamespace

import pytest

from surefoot.core.errors import ConfigError
from surefoot.frontend.parsers import Arguments, CallStart, Content, Reply, ReplyFormat, Tool
from tests.frontend.parsers import spellings
from tests.frontend.parsers.spellings import as_object, as_python, as_xml, dump

NO_TOKENS = SimpleNamespace(get_added_vocab=dict)
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "on": {"type": "boolean"},
    "list": {"type": "array"},
    "map": {"type": "object"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/digits"}, {"type": "null"}]},
}
TOOLS = [
    Tool("note", {"properties": PROPERTIES, "$defs": {"digits": {"enum": ["1", "2"]}}}),
    Tool("now"),
    Tool.free_text("say"),
]


# A parser's name, and calls as they may follow text.
SPELLINGS = [
    *((name, spellings.SPELLINGS[name]) for name in ("hermes", "qwen3_coder", "mistral")),
    *((name, spellings.SPELLINGS[name]) for name in ("lfm2", "nemotron_json", "granite")),
    *((name, spellings.SPELLINGS[name]) for name in ("glm45", "glm47", "minimax_m2", "gemma4")),
    *((name, spellings.SPELLINGS[name]) for name in ("deepseek_v3", "deepseek_v31", "seed_oss")),
    ("llama3_json", lambda cs: "<|python_tag|>" + spellings.SPELLINGS["llama"](cs)),
    ("pythonic", lambda cs: f"<|python_start|>{as_python(cs)}<|python_end|>"),
    ("mistral", lambda cs: f"[TOOL_CALLS][{', '.join(as_object(*c, id='a1b2c3d4e') for c in cs)}]"),
    (
        "mistral",
        lambda cs: "".join(f"[TOOL_CALLS]{n}[CALL_ID]a1b2c3d4e[ARGS]{dump(a)}" for n, a in cs),
    ),
]
AWKWARD = [
    *["</tool_call>", "<tool_call>", "</parameter>", "</function>x", "</think>", "[TOOL_CALLS]"],
    *['"', "\\", "{", "}", "]", "<", "\n", " ", "7", "true", "안녕", "🙂"],
    *["'", ")", ",", "\x00", "\\u12", "\\ud83c", "<parameter=", "**"],
]


def parser(name, prompt="", tools=TOOLS, **options):
    return plan(name, prompt, tuple(tool.name for tool in tools), **options).parser()


@functools.cache
def plan(name, prompt, tools, **options):
    form = ReplyFormat(NO_TOKENS, "<think>", name, constrain_tool_calls=False)
    return form.plan(prompt, [tool for tool in TOOLS if tool.name in tools], **options)


def summary(reply):
    return reply.reasoning, reply.content, [(c.name, c.arguments) for c in reply.tool_calls]


def parse(name, text, is_cut=False, **options):
    """The unstreamed result, having checked that every way of cutting the text gives it too."""
    reading = parser(name, **options)
    whole = summary(Reply.join(reading.feed(text) + reading.finish(is_cut)))
    random = Random(text)
    places = range(len(text))
    halves = [[at] for at in random.sample(places, min(len(text), 12))]
    for cuts in [places, *halves, *(sorted(random.sample(places, len(text) // n)) for n in (2, 5))]:
        reading = parser(name, **options)
        pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
        events = [event for piece in pieces for event in reading.feed(piece)]
        events += reading.finish(is_cut)
        assert summary(Reply.join(events)) == whole, pieces
        assert reading.calls == len(whole[2])
        for before, event in pairwise([None, *events]):
            assert isinstance(event, CallStart) or event.text
            if isinstance(event, Arguments):
                assert isinstance(before, CallStart | Arguments) and before.index == event.index
    return whole


def random_call(random):
    if random.random() < 0.2:
        return "now", {}
    text = "".join(random.choices(AWKWARD, k=random.randint(0, 6)))
    values = {
        "text": re.sub(
            r"(^|\n|</parameter>\s*)(?=</function>|<parameter=)", r"\1.", text
        ),  # No escapes.
        "count": random.randint(-9, 99),
        "ratio": random.choice([2, 0.5, 1e-7]),
        "on": random.random() < 0.5,
        "list": [1, {"a": "</tool_call>]"}],
        "map": {"name": "x", "arguments": {}},
        "maybe": random.choice(["1", None]),
    }
    return "note", dict(random.sample(sorted(values.items()), random.randint(1, 5)))


@pytest.mark.parametrize("case", range(120))
def test_calls_come_back_as_they_were_written(case):
    random = Random(case)
    name, spell = SPELLINGS[case % len(SPELLINGS)]
    calls = [random_call(random) for _ in range(random.randint(1, 3))]
    thought = random.choice(["", "Is a < b?\n\nI could use <tool_call>."])
    content = random.choice(["", "Let me look: a < b [1]."])
    text = (thought and f"<think>\n{thought}\n</think>\n\n") + (content and f"{content}\n")

    result = parse(name, text + spell(calls))

    assert result == (thought, content, [(name, dump(arguments)) for name, arguments in calls])


def check_every_cut(name, spell):
    calls = [("now", {}), ("note", {"text": "a", "count": 17, "on": True}), ("say", {"input": "b"})]
    text, written = spell(calls), ["{}", dump(calls[1][1]), "b"]
    for end in range(len(text) + 1):
        reading = parser(name)
        reply = Reply.join(reading.feed(text[:end]) + reading.finish(is_cut=True))
        if not reply.tool_calls:
            continue
        *earlier, last = (call.arguments for call in reply.tool_calls)
        whole = written[len(earlier)]
        assert not reply.content and earlier == written[: len(earlier)], text[:end]
        assert whole.startswith(last) and (last == whole or reading.has_cut_call), text[:end]
        assert whole == "b" or reading.has_cut_call == (last != whole), text[:end]
    assert len(reply.tool_calls) == 3 and not reading.has_cut_call


@pytest.mark.parametrize(("name", "spell"), SPELLINGS)
def test_a_call_that_is_cut_anywhere_is_not_whole_and_leaks_no_tag(name, spell):
    check_every_cut(name, spell)


@pytest.mark.parametrize("name", ["qwen3_coder", "seed_oss", "glm47", "minimax_m2"])
def test_a_call_that_the_model_ends_within_a_key_stays_open(name):
    text = spellings.SPELLINGS[name]([("note", {"text": "a", "count": 7})]).partition("unt")[0]
    assert parse(name, text)[2] == [("note", '{"text": "a"')]


@pytest.mark.parametrize("case", range(180))
def test_damaged_calls_lose_no_text(case):
    random = Random(case)
    name, spell = SPELLINGS[case % len(SPELLINGS)]
    text = spell([("note", {"text": "a", "count": 7}), ("now", {})])
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(text) + 1)
        damage = random.choice(["", "§", "§", *random.sample(AWKWARD, 2)])
        text = text[:at] + damage + text[at + random.choice([0, 0, 1, 4, 1000]) :]

    _, content, calls = parse(name, text)

    if "a1b2c3d4e" not in spell([("now", {})]):  # The model's own ids are not kept.
        assert (content + "".join(map("".join, calls))).count("§") == text.count("§")
    if not calls:
        assert content == re.sub(r"<\|(python|tool_call)_(tag|start|end)\|>", "", text)


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("qwen25", '<tool_call>{"name": "now"}</tool_call>', "", [("now", "{}")]),
        ("qwen", '<tool_call>{"name":"now","arguments":null}', "", [("now", "{}")]),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}', "", [("f", '{"a": 1}')]),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}',
            "",
            [("f", '{"a": 1}')],
        ),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "b', "", [("f", '{"a": "b')]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}\n</tool_call>\n', "", [("f", "{}")]),
        ("hermes", 'a\n<tool_call>{"name": "f"}</tool_call>\nb\n', "a\nb\n", [("f", "{}")]),
        ("hermes", '<tool_call>{"name": "f", "a": 1}</tool_call>', None, []),
        ("hermes", '<tool_call>{"name": "\\ud83c"}</tool_call>', None, []),
        ("hermes", " Plain <tool text. \n", None, []),
        ("llama3", ' {"type": "function", "name": "now", "parameters": {}}', "", [("now", "{}")]),
        ("llama3", '{"name": "Ada", "parameters": {}}', None, []),
        ("llama3", '{"name": "now"}', None, []),
        ("llama3", 'Write {"name": "now", "parameters": {}}.', None, []),
        ("mistral", '[TOOL_CALLS] [{"name": "now", "arguments": {}}]', "", [("now", "{}")]),
        ("mistral", "[TOOL_CALLS]now[ARGS][TOOL_CALLS]now{}", "", [("now", "{}")] * 2),
        ("qwen3_xml", "<function=now>\n</function>\n</tool_call>", "", [("now", "{}")]),
        ("qwen3_xml", "<tool_call>\n<function=now>\n</tool_call>", "", [("now", "{}")]),
        ("qwen3_xml", "<tool_call>\n<function=now>\n</func", "\n</func", [("now", "{}")]),
        ("qwen3_xml", "Write <function=name> here.", None, []),
        ("qwen3_xml", as_xml("note", {"count": "NaN"}), "", [("note", '{"count": "NaN"}')]),
        ("qwen3_xml", as_xml("note", {"text": "\n 1\n"}), "", [("note", '{"text": "\\n 1\\n"}')]),
        ("qwen3_xml", as_xml("note", {"text": "abc"})[:-39], "", [("note", '{"text": "ab')]),
        ("pythonic", "[now(), now( ) ,]\n[now()] Done.", " Done.", [("now", "{}")] * 3),
        (
            "llama4_pythonic",
            "[note(map={1: ('a',), \"b\": null,}, on = True, n=-1e-7, text='\\x41\\d\\'',)]",
            "",
            [
                (
                    "note",
                    '{"map": {"1": ["a"], "b": null}, "on": true, "n": -1e-7, "text": "A\\\\d\'"}',
                )
            ],
        ),
        (
            "pythonic",
            '[note(text="\\ud83d\\ude42\\ud83d")]',
            "",
            [("note", '{"text": "🙂\ufffd"}')],
        ),
        ("pythonic", '[note(**{"on": true})]', "", [("note", '{"on": true}')]),
        ("pythonic", "[note(list=[1, 'a", "", [("note", '{"list": [1, "a')]),
        ("pythonic", "[now](https://example.org), [fly()] or [1, 2]", None, []),
        (
            "hermes",
            '<tool_call>{"name": "say", "arguments": {"input": "a\\n\\"b',
            "",
            [("say", 'a\n"b')],
        ),
        ("hermes", '<tool_call>{"name": "say", "arguments": "a b"}', "", [("say", "a b")]),
        ("hermes", '<tool_call>{"name": "say", "arguments": {"a": 1}}', "", [("say", '{"a": 1}')]),
        ("pythonic", "[say(input='a'), say(input='b')]", "", [("say", "a"), ("say", "b")]),
        ("qwen3_xml", as_xml("say", {"input": '1\n"'}), "", [("say", '1\n"')]),
        (None, '{"name": "now", "arguments": {}}', "", [("now", "{}")]),
        (None, 'a<|python_tag|>{"name": "now", "arguments": {}}', None, []),
        ("granite", '<tool_call>[{"arguments": {}, "name": "now"}]', "", [("now", "{}")]),
        ("glm", "<tool_call>now", "", [("now", "{}")]),
        ("glm", "Write <tool_call> to call.", None, []),
        (
            "glm47",
            "<tool_call>note<arg_key>text</arg_key><arg_value> a",
            "",
            [("note", '{"text": " a')],
        ),
        ("minimax-m2", "<minimax:tool_call>\n<invoke>", None, []),
        ("lfm2", "[now()]", None, []),
        (
            "gemma4",
            '<|tool_call>call:note{a b: None,1:[x y, 01],<|"|>c<|"|>:"\\n"}',
            "",
            [("note", '{"a b": null, "1": ["x y", "01"], "c": "\\n"}')],
        ),
        ("gemma4", '<|tool_call>call:note{text:<|"|>a"}', "", [("note", '{"text": "a\\"}')]),
        ("gemma4", "<|tool_call>call:note{on:true<tool_call|>a", "a", [("note", '{"on": true')]),
        ("gemma4", "<|tool_call>call:now<tool_call|>", None, []),
        ("nemotron_json", "a<TOOLCALL>[1]</TOOLCALL>", None, []),
        ("pythonic", "a<|python_end|>[now()]", "a[now()]", []),
    ],
)
def test_what_models_really_write(name, text, content, calls):
    assert parse(name, text) == ("", text if content is None else content, calls)


@pytest.mark.parametrize("left_out", [[0], [1], [2], [0, 1, 2]])
@pytest.mark.parametrize("ending", ["\n</tool_call>", ""])
def test_qwen3_coder_may_leave_out_closing_tags(left_out, ending):
    arguments = {"text": "<a>\n</function>\n</a>", "count": 7, "map": {"a": [None]}}
    pieces = as_xml("note", arguments).removesuffix("\n</tool_call>").split("\n</parameter>")
    tags = ["" if index in left_out else "\n</parameter>" for index in range(3)]
    text = "".join(map("".join, zip(pieces, [*tags, ending], strict=True)))
    assert parse("qwen3_coder", text) == ("", "", [("note", dump(arguments))])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("list", ["a", "it's", 'a "b"\n', True, None, 1.5]),
        ("list", [(1, 2), ()]),
        ("map", {"a": {"b": [False]}, "é\x07": "True"}),
        ("other", {"a": 1}),
    ],
)
def test_qwen3_coder_may_write_values_as_python_prints_them(key, value):
    text = as_xml("note", {key: repr(value), "text": repr(value)})
    [(_, arguments)] = parse("qwen3_coder", text)[2]
    assert json.loads(arguments) == {key: json.loads(dump(value)), "text": repr(value)}


@pytest.mark.parametrize("case", range(8))
def test_any_text_parses_alike_however_it_is_cut(case):
    random = Random(case)
    calls = [("note", {"text": "a", "map": {"k": [1]}, "count": 7}), ("say", {"input": "b"})]
    for name, spell in SPELLINGS * 4:
        pieces = re.findall(r"</?\w+[>=]|<\|\w+\|>|\[[A-Z_]+\]|\w+|.", spell(calls), re.DOTALL)
        for _ in range(random.randint(1, 8)):
            at = random.randrange(len(pieces))
            noise = random.choices([*pieces, *AWKWARD, "<think>"], k=random.randint(0, 3))
            pieces[at : at + random.randint(0, 2)] = noise
        repr(parse(name, "".join(pieces))).encode()  # There is no lone surrogate.


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("", "\n<think>\na\n\nb\n</think>\n\nc\n", "a\n\nb", "c\n"),
        ("", "<think>cut </thi", "cut </thi", ""),
        ("", " a <think>b</think>", "", " a <think>b</think>"),
        ("<think>\n", "a</think>b</think>", "a", "b</think>"),
        ("<think>\n", "<think>a</think>b", "a", "b"),
        ("<think>\n\n</think>\n\n", "<think>a", "", "<think>a"),
        ("What is <think>? Assistant:", "A tag.", "", "A tag."),
    ],
)
def test_reasoning_is_split_from_the_answer(prompt, text, reasoning, content):
    assert parse(None, text, prompt=prompt, tools=()) == (reasoning, content, [])
    assert parse(None, text, prompt=prompt, tools=(), separate_reasoning=False) == ("", text, [])


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning"),
    [
        ("<|turn>model\n", "<|channel>thought\nthought\n<channel|>b", "thought"),
        ("<|channel>thought\n", "a<channel|>b", "a"),
        ("<tool_response|>", "<|channel><channel|>b", ""),
        ("<|turn>model\n", "<|channel>thought<channel|>b", ""),
        ("<|channel>thought\n", "thoughts<channel|>b", "thoughts"),
        ("<|channel>thought\n<channel|>", "b", ""),
    ],
)
def test_gemma_4_thinks_in_a_channel(prompt, text, reasoning):
    reading = ReplyFormat(NO_TOKENS, "<|channel>thought").plan(prompt).parser()
    events = [event for character in text for event in reading.feed(character)]
    assert summary(Reply.join(events + reading.finish())) == (reasoning, "b", [])


@pytest.mark.parametrize("prompt", ["", "<think>\n"])
def test_any_text_is_split_as_a_regex_splits_it(prompt):
    opening = r"\s*(?:<think>)?" if prompt else r"\s*<think>"
    pattern = re.compile(rf"{opening}\n*(.*?)\n*(?:</think>\n*(.*))?", re.DOTALL)
    pieces = ["<think>", "</think>", "<thi", "</think", "<", ">", "\n", "\n\n", " ", "a", "🙂"]
    for case in range(150):
        random = Random(case)
        text = "<think>" * (case % 2) + "".join(random.choices(pieces, k=random.randint(1, 8)))
        match = pattern.fullmatch(text)
        expected = match.groups("") if match else ("", text)
        assert parse(None, text, prompt=prompt, tools=()) == (*expected, []), text


@pytest.mark.parametrize("name", ["pythonic", "qwen3_coder"])
def test_any_value_that_python_prints_comes_back(name):
    characters = [*AWKWARD[6:], "\t", "\r", "\x7f", "\x85", "\u2028", "\U000e0001", "/", "\\/", ":"]

    def value(depth):
        text = "".join(random.choices(characters, k=random.randint(0, 3)))
        if not depth or random.random() < 0.4:
            return random.choice([text, text, None, True, False, -3, 10**20, 1e22, -2.5e-9])
        items = [value(depth - 1) for _ in range(random.randint(0, 3))]
        return random.choice([items, tuple(items), {f"{text}{i}": v for i, v in enumerate(items)}])

    for case in range(40):
        random = Random(case)
        values = [value(3), value(1)]
        text = as_xml("note", {"list": repr(values)})
        text = as_python([("note", {"list": values})]) if name == "pythonic" else text
        [(_, arguments)] = parse(name, text)[2]
        assert json.loads(arguments) == {"list": json.loads(dump(values))}, text


@pytest.mark.parametrize(("name", "spell"), SPELLINGS)
def test_text_and_arguments_stream_before_they_end(name, spell):
    reading = parser(name)
    assert reading.feed("Hello") == [Content("Hello")]
    start, arguments = reading.feed(spell([("note", {"text": "ab§"})]).partition("§")[0])
    assert (start.name, arguments.text) == ("note", '{"text": "ab')


def test_ids_differ_and_fit_mistrals_templates():
    calls = parser("mistral").parse("[TOOL_CALLS]now[ARGS]{}" * 20).tool_calls
    assert len({call.id for call in calls}) == 20
    assert all(re.fullmatch("[A-Za-z0-9]{9}", call.id) for call in calls)


def test_with_tool_choice_none_a_call_is_text():
    text = SPELLINGS[0][1]([("now", {})])
    assert parse("hermes", text, tool_choice="none") == ("", text, [])


@pytest.mark.parametrize(("name", "spell"), SPELLINGS[:5])
@pytest.mark.parametrize("filler", [" ", "<", "[", "<tool_call>", "</parameter> ", "[TOOL_CALLS]"])
def test_the_work_grows_no_faster_than_the_text(name, spell, filler):
    def work(count):
        call = spell([("note", {"text": "§", "list": "§"})]).replace("§", filler * count)
        reading, calls = parser(name), itertools.count()
        sys.setprofile(lambda *_: next(calls))
        try:
            for character in filler * count + call + filler * count:
                reading.feed(character)
            reading.finish()
        finally:
            sys.setprofile(None)
        return next(calls)

    assert work(40) <= 4 * work(10)


@pytest.mark.parametrize("name", spellings.TEMPLATES)
def test_the_template_chooses_the_format(name):
    reading = ReplyFormat(NO_TOKENS, spellings.TEMPLATES[name]).plan("", TOOLS).parser()
    reply = reading.parse(spellings.SPELLINGS[name]([("now", {})]))
    assert summary(reply) == ("", "", [("now", "{}")])


def test_seed_oss_has_its_own_markers_for_thinking():
    form = ReplyFormat(NO_TOKENS, spellings.TEMPLATES["seed_oss"] + "<seed:think>")
    text = "<seed:think>hm</seed:think>" + spellings.as_seed("now", {})
    assert summary(form.plan("", TOOLS).parser().parse(text)) == ("hm", "", [("now", "{}")])


@pytest.mark.parametrize("own_form", ["<tool_calls>[", '<invoke name="'])
def test_a_template_that_only_mentions_hermess_tag_has_no_known_format(own_form, caplog):
    ReplyFormat(NO_TOKENS, f"<tool_call> {own_form}").plan("", TOOLS)
    assert "no known format" in caplog.text


@pytest.mark.parametrize("flag", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_parser_is_refused_by_name(flag):
    with pytest.raises(ConfigError, match=f"--{flag.replace('_', '-')} wibble.*mistral"):
        ReplyFormat(NO_TOKENS, None, **{flag: "wibble"})
