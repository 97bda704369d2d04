import csv
import gzip
import io
import json

import pytest

from surefoot.core.errors import ConfigError
from surefoot.system.prompt_files import read_prompts

TEXTS = ["Où est le café?", 'Say "hi", then stop.']


def user(text):
    return {"role": "user", "content": text}


def read(tmp_path, content, name="prompts.jsonl", encoding="utf-8"):
    (tmp_path / name).write_bytes(content.encode(encoding))
    return [prompt.messages for prompt in read_prompts(tmp_path / name)]


@pytest.mark.parametrize(
    "shape",
    [
        lambda text: text,
        lambda text: {"prompt": text, "id": 7},
        lambda text: {"text": text},
        lambda text: {"question": text, "answer": "No."},
        lambda text: {"instruction": text, "input": "", "output": "No."},
        lambda text: {"turns": [text, "And then?"]},
        lambda text: [user(text)],
        lambda text: {"prompt": [user(text)]},
        lambda text: {"messages": [user(text), {"role": "assistant", "content": "No."}]},
        lambda text: {"conversations": [{"from": "human", "value": text}, {"from": "gpt"}]},
        lambda text: {"custom_id": "a", "body": {"messages": [user(text)]}},
    ],
)
@pytest.mark.parametrize("as_array", [False, True])
def test_every_shape_of_record_gives_the_same_prompts(tmp_path, shape, as_array):
    records = list(map(shape, TEXTS))
    content = json.dumps(records, indent=2) if as_array else "\n".join(map(json.dumps, records))
    assert read(tmp_path, content) == [[user(text)] for text in TEXTS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_plain_text_has_a_prompt_on_each_line(tmp_path, encoding, ending):
    content = ending.join([TEXTS[0], "", f"\ufeff  {TEXTS[1]} ", ""])
    assert read(tmp_path, content, "prompts.txt", encoding) == [[user(text)] for text in TEXTS]


def test_a_conversation_keeps_all_but_its_last_answer(tmp_path):
    answer = {"role": "assistant", "content": "Yes."}
    chat = [{"role": "system", "content": "Be brief."}, user("One?"), answer, user("Two?")]
    records = [{"messages": [*chat, answer]}, {"instruction": "Sort.", "input": "b a"}]
    assert read(tmp_path, json.dumps(records)) == [chat, [user("Sort.\n\nb a")]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no prompts"),
        ('[\n  {"prompt": "Hi"},\n  {"prompt": Ho}\n]', "line 3, is not valid JSON"),
        ('{"prompt": "Hi"}\n{"prompt": ', "line 2, is not valid JSON"),
        ('{"prompt": "Hi"}\n\n{"title": "Hi"}', 'line 3, needs "prompt"'),
        ('{"prompt": "Hi"}\n{"prompt": [1, 2]}', 'line 2, needs "prompt"'),
        ('{"messages": [{"role": "assistant", "content": "Hi"}]}', "line 1, has no message"),
        ('{"input": [{"type": "function_call"}]}', 'line 1, has a message without a "role"'),
        ('[{"prompt": "Hi"}, {"title": "Hi"}]', 'item 2, needs "prompt"'),
    ],
)
def test_a_bad_file_is_refused_by_its_line(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, content)


def test_empty_prompts_are_skipped_with_a_warning(tmp_path, caplog):
    records = [{"prompt": text} for text in (TEXTS[0], None, " ", TEXTS[1])] + [{"messages": []}]
    assert read(tmp_path, "\n".join(map(json.dumps, records))) == [[user(text)] for text in TEXTS]
    assert "Skipping 3 empty prompts" in caplog.text


@pytest.mark.parametrize("system", ["system", "system_prompt", "instructions"])
@pytest.mark.parametrize("key", ["instruction", "prompt", "question"])
def test_a_system_prompt_and_an_input_reach_the_messages(tmp_path, caplog, system, key):
    record = {system: "Be brief.", key: "Sort.", "input": "b a", "output": "a b", "id": "x"}
    expected = [{"role": "system", "content": "Be brief."}, user("Sort.\n\nb a")]
    assert read(tmp_path, json.dumps(record)) == [expected]
    assert not caplog.records


def test_fields_that_are_left_out_are_named_once(tmp_path, caplog):
    read(tmp_path, json.dumps([{"prompt": "Hi", "history": [["a", "b"]], "score": 3}] * 2))
    [record] = caplog.records
    assert "fields ['history'] of" in record.message


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_has_a_prompt_in_each_row(tmp_path, delimiter, encoding):
    texts = [*TEXTS, "Two;\nlines"]
    rows = [("ID", " Prompt"), *enumerate(texts), ("", "")]
    csv.writer(table := io.StringIO(), delimiter=delimiter).writerows(rows)
    assert read(tmp_path, table.getvalue(), "a.csv", encoding) == [[user(text)] for text in texts]


@pytest.mark.parametrize("above", ["sep=;\n", "My prompts, 2nd try\n\n", "Author;Ann\n;\n"])
def test_lines_above_the_header_are_skipped_with_a_warning(tmp_path, caplog, above):
    assert read(tmp_path, f'{above}id;"Prompt"\n1;Well, hi\n', "a.csv") == [[user("Well, hi")]]
    assert "above the header" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no prompts"),
        ("Hi\nHo\n", 'needs a header with a column "prompt"'),
        ("Title\n\nprompt\nWell, well\n", "line 4, has more cells than the header"),
        ("prompt\nHi\nWell, well\n", "line 3, has more cells than the header"),
        ('prompt\n"Hi\n', "line 2, is not a valid row"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, content, "prompts.csv")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a\né".encode("latin-1"), "line 2, is not UTF-8. Save the file as UTF-8"),
        ("a".encode("utf-16-le"), "line 1, has a NUL character.*Save the file as UTF-8"),
        ("a".encode("utf-32"), "Save the file as UTF-8"),
        (gzip.compress(b"a"), "unpack it"),
    ],
    ids=range(4),
)
def test_other_encodings_are_refused_with_the_cure(tmp_path, data, message):
    (path := tmp_path / "prompts.txt").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_prompts(path)
