import json
from collections import Counter

import pytest

from surefoot.bench.prompts import Prompt, PromptSource, read_prompts
from surefoot.bench.workload import Workload
from surefoot.core.errors import SurefootError

RECORDS = [{"category": "qa", "turns": ["Où?\u2028", "Why?"]}, {"prompt": "Two"}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


class Characters:
    def tokenize(self, text):
        return list(map(ord, text))

    def detokenize(self, tokens):
        return "".join(map(chr, tokens))


def deal(prompts, **settings):
    return PromptSource(prompts, seed=0).deal(Workload(**settings), Characters())


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode(),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("utf-16-le"),
        LINES.replace("\n", "\r\n\r\n").encode(),
        LINES.replace("\n", "\r").encode(),
        LINES.replace("\n", "\n\ufeff").encode(),
        json.dumps(RECORDS, indent=2).encode(),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    ],
    ids=range(9),
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (path := tmp_path / "prompts").write_bytes(data)
    assert read_prompts(path) == [("qa", ("Où?\u2028", "Why?")), ("uncategorized", ("Two",))]


def test_a_text_file_has_a_prompt_on_each_line(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("{name} is\r\n\r\n Two \r\n")
    assert [prompt.turns for prompt in read_prompts(path)] == [("{name} is",), ("Two",)]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"\n", "holds no prompts"),
        (b'{"prompt": "a"}\n{"prompt": "b\n', "line 2, is not valid JSON"),
        (b'{"prompt": "a"}\n\n{"question": "b"}', 'line 3, needs "prompt"'),
        ('{"prompt": "a"}\n{"prompt": "é"}'.encode("latin-1"), "line 2, is not UTF-8"),
        (b"\x1f\x8b\x08\x00\x00\x00", "not a text file"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, data, problem):
    (path := tmp_path / "prompts.jsonl").write_bytes(data)
    with pytest.raises(SurefootError, match=problem):
        read_prompts(path)


def test_prompts_spread_over_categories_and_never_repeat():
    sizes = {"large": 40, "medium": 5, "small": 3}
    prompts = [Prompt(name, (f"{name} {n}",)) for name, size in sizes.items() for n in range(size)]
    conversations = deal(prompts * 2, streams=500)
    assert Counter(c.category for c in conversations[:9]) == dict.fromkeys(sizes, 3)
    assert Counter(c.category for c in conversations) == sizes | {"generated": 452}
    assert len({c.turns[0] for c in conversations}) == 500


@pytest.mark.parametrize("length", [1, 2, 9, 10, 11, 512])
def test_an_exact_length_is_exact(length):
    (conversation,) = deal([Prompt("qa", ("0123456789",))], prompt_tokens=length)
    assert len(conversation.token_ids) == length


def test_a_cap_keeps_both_ends_and_leaves_short_prompts():
    prompts = [Prompt("long", ("0123456789",)), Prompt("short", ("abc",))]
    assert {c.turns[0] for c in deal(prompts, streams=2, max_prompt_tokens=5)} == {"01289", "abc"}
