"""EAGLE's trees of 64 nodes, in many chats at once that do not fit the pool together.

The requests are those of SGLang's `RuntimeEndpoint`, which sends the whole text so far.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import tiny, tiny_heads
from tests.scenarios.twins import POLICIES, assert_speculated, plainly, serve

CHATS, TURNS, TOKENS = 10, 2, 100
SAMPLING = {"max_new_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "stop": []}
SAMPLING |= {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "regex": None, "json_schema": None}
SAMPLING |= {"skip_special_tokens": True, "spaces_between_special_tokens": True}


def chat(server, index):
    words, text, turns = tiny.CORPUS.split(), tiny.CORPUS[:120], []
    for turn in range(TURNS):
        text += f"\nUser: {' '.join(words[3 * index + turn :][:4])}\nAssistant:"
        response = server.http.post("/generate", json={"text": text, "sampling_params": SAMPLING})
        reply = response.raise_for_status().json()
        assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": TOKENS}
        turns.append((text, reply["output_ids"]))
        text += reply["text"]
    return turns


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
def test_chats_are_preempted_while_trees_are_verified(tiny_llama, policy):
    with serve(
        f"--model {tiny_llama} --speculative-algo EAGLE "
        f"--speculative-draft {tiny_heads.shared('eagle', tiny_llama)} --speculative-num-steps 5 "
        "--speculative-eagle-topk 8 --speculative-num-draft-tokens 64 --mem-fraction 0.7 "
        f"--max-total-tokens 512 {policy}"
    ) as server:
        assert server.http.get("/get_model_info").json()["model_path"] == str(tiny_llama)
        with ThreadPoolExecutor(CHATS) as pool:
            chats = list(pool.map(lambda index: chat(server, index), range(CHATS)))
        assert server.metric("vllm:num_preemptions_total") > 0
        assert server.metric("vllm:prefix_cache_hits_total") > 0
        assert_speculated(server, policy)

    turns = [turn for turns in chats for turn in turns]
    params = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    expected = plainly(tiny_llama, [(text, params) for text, _ in turns])
    assert [[tokens] for _, tokens in turns] == expected
