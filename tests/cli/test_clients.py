"""`surefoot chat` and `surefoot bench` on a real engine."""

import json
import re
import subprocess

import pytest

from tests.servers import SUREFOOT

pytestmark = pytest.mark.slow


def test_chat_keeps_the_conversation_and_survives_a_refusal(server, tiny_llama):
    def reply_to(*texts):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
        reply = server.http.post("/v1/chat/completions", json={"messages": messages})
        return reply.json()["choices"][0]["message"]["content"]

    first = reply_to("Be brief.", "Hello")
    second = reply_to("Be brief.", "Hello", first, "More")
    typed = ["Hello", "a b c " * 3000, "", "More", "/clear", "Hello", "/exit", "Unread"]
    options = ["--temperature", "0", "--max-tokens", "24", "--system-prompt", "Be brief."]

    done = subprocess.run(
        [SUREFOOT, "chat", tiny_llama, "--threads", "1", *options],
        input="\n".join(typed).encode(),
        capture_output=True,
    )

    assert done.returncode == 0, done.stderr
    assert first != second
    printable = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", f"{first}\n{second}\n{first}\n")
    assert done.stdout.decode() == printable
    assert b"context length" in done.stderr


def test_the_benchmark_gets_the_work_that_it_asks_for(server, tmp_path):
    saved = tmp_path / "out.json"
    command = [SUREFOOT, "bench", f"tiny={server.url}", "--api-key", server.key, "--json", saved]
    command += ["--rounds", "2", "--output-tokens", "8", "--streams", "2"]
    subprocess.run([*command, "-w", "prompt-tokens=77", "-w", "system-tokens=100"], check=True)

    results = json.loads(saved.read_text())["results"]
    exact, shared = (result["overall"]["servers"]["tiny"] for result in results)
    assert exact["prompt_tokens"]["median"] == 77
    assert exact["cached_tokens"]["high"] < 10  # Their labels may begin alike.
    assert exact["output_tokens"]["median"] == shared["output_tokens"]["median"] == 8
    assert shared["cached_tokens"]["low"] > 0
