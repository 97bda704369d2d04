"""Fields drawn at random: whatever they are, a stream ends as the unstreamed request does."""

import random

import pytest

from tests.server.helpers import HELLO, TOOLS, WEATHER_SCHEMA, data_of

COMMON = {
    "n": [2, 3],
    "best_of": [3, 4],
    "temperature": [0, 0.7, 2],
    "top_k": [1, 5],
    "min_tokens": [1, 9],
    "ignore_eos": [True],
    "stop": ["e", ["th", "\ufffd"]],
    "stop_regex": ["[aeiou]\\s"],
    "stop_token_ids": [list(range(0, 400, 9))],
    "include_stop_str_in_output": [True],
    "skip_special_tokens": [False],
    "logit_bias": [{"2": 8}, {"1": 8}],
    "allowed_token_ids": [list(range(200))],
    "truncate_prompt_tokens": [-1, 1, 3],
    "prompt_logprobs": [0, 2],
    "guided_json": [WEATHER_SCHEMA],
    "return_tokens_as_token_ids": [True],
}
OWN = {
    "/v1/completions": {
        "prompt": ["안녕 🙂", [5], ["a", "The sky is"], [[1, 2], [300] * 70], "<|im_end|>"],
        "echo": [True],
        "logprobs": [0, 3],
    },
    "/v1/chat/completions": {
        "messages": [[*HELLO, {"role": "assistant", "content": "The"}]],
        "logprobs": [True],
        "tools": [TOOLS],
        "tool_choice": ["none", "required"],
        "parallel_tool_calls": [False],
        "continue_final_message": [True],
        "reasoning_effort": ["none", "high"],
    },
}


def essence(choices):
    """Of whole choices or of their chunks: each one's text, arguments, tokens and ending."""
    joined = {}
    for choice in choices:
        text, arguments, ids, _ = joined.get(choice["index"], ("", "", [], None))
        message = choice.get("message") or choice.get("delta") or {}
        calls = message.get("tool_calls", [])
        joined[choice["index"]] = (
            text + (choice.get("text") or message.get("content") or ""),
            arguments + "".join(call["function"]["arguments"] for call in calls),
            ids + choice.get("token_ids", []),
            (choice["finish_reason"], choice.get("stop_reason")),
        )
    return joined


@pytest.mark.parametrize("case", range(100))
def test_a_stream_ends_as_the_unstreamed_request_does(server, case):
    rng = random.Random(case)
    path = rng.choice(list(OWN))
    body = {"messages": HELLO} if "chat" in path else {"prompt": "Hello"}
    body |= {"seed": case, "max_tokens": rng.choice([0, 1, 12, 40]), "return_token_ids": True}
    for fields, share in ((COMMON, 0.25), (OWN[path], 0.5)):
        body |= {
            name: rng.choice(values) for name, values in fields.items() if rng.random() < share
        }

    whole = server.http.post(path, json=body)
    stream = server.http.post(path, json=body | {"stream": True})

    chunks = data_of(stream.text.split("\n")) if stream.is_success else [stream.json()]
    if whole.is_success:
        parts = [choice for chunk in chunks for choice in chunk["choices"]]
        assert essence(parts) == essence(whole.json()["choices"])
    else:
        assert whole.status_code == chunks[-1]["error"]["code"] == 400
