import json

import pytest

from surefoot.system.json_records import json_records

VALUES = [{"id": n, "body": {"messages": [{"content": "Où?\u2028"}], "n": 2}} for n in range(3)]


def joined(separator="\n", **layout):
    return separator.join(json.dumps(value, ensure_ascii=False, **layout) for value in VALUES)


@pytest.mark.parametrize(
    "text",
    [
        *(joined(), joined("\n\n  "), joined("\n\ufeff"), joined() + "\n\x1a", joined("")),
        *(joined(indent=2), joined(indent=0), json.dumps(VALUES), json.dumps(VALUES, indent="\t")),
    ],
    ids=range(9),
)
def test_every_layout_gives_the_same_values(text):
    assert [(record.value, record.problem) for record in json_records(text)] == [
        (value, None) for value in VALUES
    ]


@pytest.mark.parametrize("indent", [None, 2, "\t"])
@pytest.mark.parametrize("bad", range(3))
def test_a_typo_fails_only_its_own_record_and_names_its_line(indent, bad):
    text = joined(indent=indent).replace(f'"id": {bad}', f'"id" {bad}')
    line = text[: text.index(f'"id" {bad}')].count("\n") + 1
    records = json_records(text)
    assert [record.value for record in records] == [*VALUES[:bad], None, *VALUES[bad + 1 :]]
    assert records[bad].place == f"line {line}" and "is not valid JSON" in records[bad].problem


def test_a_line_that_is_cut_anywhere_fails_alone():
    first, second, third = joined().split("\n")
    for size in range(1, len(second)):
        records = json_records(f"{first}\n{second[:size]}\n\n{third}")
        assert [record.value for record in records] == [VALUES[0], None, VALUES[2]]
        assert [record.place for record in records] == ["line 1", "line 2", "line 4"]
