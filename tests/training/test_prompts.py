import json

import pytest

from surefoot.core.errors import ConfigError
from surefoot.training.prompts import read_prompts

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
    content = ending.join([TEXTS[0], "", f"  {TEXTS[1]} ", TEXTS[0], ""])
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
        ('"Hi"\n"Hi"', "one prompt"),
        ('[\n  {"prompt": "Hi"},\n  {"prompt": Ho}\n]', "line 3, is not valid JSON"),
        ('{"prompt": "Hi"}\n{"prompt": ', "line 2, is not valid JSON"),
        ('{"prompt": "Hi"}\n\n{"title": "Hi"}', 'line 3, needs "prompt"'),
        ('{"prompt": "Hi"}\n{"prompt": [1, 2]}', 'line 2, needs "prompt"'),
        ('{"messages": [{"role": "assistant", "content": "Hi"}]}', "line 1, has no message"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, content)


def test_empty_prompts_are_skipped_with_a_warning(tmp_path, caplog):
    records = [{"prompt": text} for text in (TEXTS[0], None, " ", TEXTS[1])] + [{"messages": []}]
    assert read(tmp_path, "\n".join(map(json.dumps, records))) == [[user(text)] for text in TEXTS]
    assert "Skipping 3 empty prompts" in caplog.text


def test_a_table_is_not_taken_for_lines_of_text(tmp_path):
    with pytest.raises(ConfigError, match="is a table"):
        read(tmp_path, "id,prompt\n1,Hi\n", "prompts.csv")
