import errno
import json
import os
import subprocess
from contextlib import closing

import pytest

from surefoot.cli.batch_files import Results, read_jobs
from surefoot.core.errors import ConfigError
from tests.servers import SUREFOOT, wait_until


def request(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def jobs_of(folder, *names, model="m"):
    path = folder / "in.jsonl"
    path.write_text("".join(request(name, prompt=name) + "\n" for name in names))
    return read_jobs(path, model)


def answer(path, jobs):
    """Answer what is pending, last first. Returns the ids of those."""
    with closing(Results(path, jobs)) as results:
        pending = results.pending
        for job in reversed(pending):
            results.add(job, 200, {"text": job.custom_id})
        results.sort()
    return [job.custom_id for job in pending]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"custom_id": "b", ', "is not valid JSON"),
        (b"[" * 100_000, "is nested too deeply"),
        (b'{"custom_id": "caf\xe9"}', "is not UTF-8"),
        (b"7", "is not a JSON object"),
        (b'{"custom_id": ["b"]}', 'needs a "custom_id"'),
        (request("a").encode(), 'repeats the "custom_id" of line 1'),
        (request("b", "/flush_cache").encode(), 'needs a "url" among'),
        (request("b", stream=True).encode(), 'asks for a "stream"'),
    ],
    ids=range(8),
)
def test_a_bad_line_fails_alone(tmp_path, line, problem):
    path = tmp_path / "in.jsonl"
    path.write_bytes(b"\r\n".join([request("a").encode(), b"", line, request("c").encode()]))
    first, bad, last = read_jobs(path, "m")
    assert (first.problem, last.problem) == (None, None)
    assert bad.problem.startswith(f"Line 3 {problem}")


@pytest.mark.parametrize("as_array", [False, True])
def test_a_typo_in_an_indented_file_is_named_by_its_line(tmp_path, as_array):
    record = json.loads(request("a", prompt="Hi"))
    text = json.dumps([record] if as_array else record, indent=2).replace('"POST"', "POST")
    (path := tmp_path / "in.jsonl").write_text(text)
    with pytest.raises(ConfigError, match=f"line {3 + as_array}, is not valid JSON"):
        read_jobs(path, "m")


def test_a_run_advances_on_a_disk_without_room_for_a_copy(tmp_path, monkeypatch, caplog):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "out.jsonl"
    answer(path, jobs_of(tmp_path, "a"))
    jobs = jobs_of(tmp_path, "a", "b", "c")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)  # Only a copy is synced.
        assert answer(path, jobs) == ["b", "c"]
    assert [line["custom_id"] for line in read_lines(path)] == ["a", "c", "b"]
    assert "no room to sort" in caplog.text
    assert answer(path, jobs) == []
    assert [line["custom_id"] for line in read_lines(path)] == ["a", "b", "c"]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_run_cut_at_any_byte_resumes_to_the_same_file(tmp_path):
    jobs, path = jobs_of(tmp_path, "a", "b"), tmp_path / "out.jsonl"
    answer(path, jobs)
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        complete = whole[: size + 1].count(b"\n")
        assert answer(path, jobs) == ["a", "b"][complete:]
        assert path.read_bytes() == whole
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_failed_and_new_lines_are_run_and_answers_are_kept(tmp_path):
    path = tmp_path / "out.jsonl"
    good, bad = jobs = jobs_of(tmp_path, "good", "bad")
    with closing(Results(path, jobs)) as results:
        results.add(bad, 400, {"error": {"message": "No."}})
        results.add(good, 200, {})
    assert answer(path, jobs_of(tmp_path, "new", "good", "bad")) == ["new", "bad"]
    assert [line["custom_id"] for line in read_lines(path)] == ["new", "good", "bad"]


@pytest.mark.parametrize(
    "content", [b"notes", b"\n", b"\xff\xfe", b'{"id": "batch_req_1", "error": {}}\n', b"{}"]
)
def test_a_foreign_file_is_left_as_it_is(tmp_path, content):
    (path := tmp_path / "out.jsonl").write_bytes(content)
    with pytest.raises(ConfigError, match="not written by run-batch"):
        answer(path, jobs_of(tmp_path, "a"))
    assert path.read_bytes() == content


@pytest.mark.parametrize(("name", "model"), [("b", "m"), ("a", "other")])
def test_the_output_of_another_batch_is_left_as_it_is(tmp_path, name, model):
    path = tmp_path / "out.jsonl"
    answer(path, jobs_of(tmp_path, "a"))
    before = path.read_bytes()
    with pytest.raises(ConfigError, match="another request or model"):
        answer(path, jobs_of(tmp_path, name, model=model))
    assert path.read_bytes() == before


def test_two_runs_cannot_share_an_output(tmp_path):
    jobs, path = jobs_of(tmp_path, "a"), tmp_path / "out.jsonl"
    with closing(Results(path, jobs)), pytest.raises(ConfigError, match="Another run"):
        Results(path, jobs)


@pytest.mark.slow
def test_a_killed_run_resumes_and_answers_each_line_once(tmp_path, tiny_llama):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [request(n, prompt=[5, 6 + n], max_tokens=32, ignore_eos=True) for n in range(60)]
    chat = [{"role": "user", "content": "Hello"}]
    lines += [
        request("chat", "/v1/chat/completions", messages=chat, max_tokens=2),
        request("refused", prompt="a", temperature=-1),
        "{",
    ]
    source.write_text("\n".join(lines))
    command = [SUREFOOT, "run-batch", tiny_llama, "-i", source, "-o", target]
    command += ["--max-num-seqs", "2", "--max-queued-requests", "2", "--threads", "1"]

    with subprocess.Popen(command) as first:
        wait_until(
            lambda: (
                first.poll() is not None or (target.exists() and "choices" in target.read_text())
            ),
            "a request is answered",
        )
        first.kill()
    kept = [line for line in target.read_text().split("\n")[:-1] if "choices" in line]
    second = subprocess.run(command, capture_output=True, text=True)

    assert second.returncode == 0, second.stderr
    assert "61 of 63 requests are answered" in second.stderr
    assert kept and set(kept) <= set(target.read_text().splitlines())
    results = read_lines(target)
    assert [result["custom_id"] for result in results] == [*range(60), "chat", "refused", None]
    *answers, refused, broken = results
    tokens = [result["response"]["body"]["usage"]["completion_tokens"] for result in answers[:60]]
    assert tokens == [32] * 60
    assert answers[60]["response"]["body"]["object"] == "chat.completion"
    assert refused["response"]["status_code"] == 400
    assert "temperature" in refused["error"]["message"]
    assert "Line 63 is not valid JSON" in broken["error"]["message"]
