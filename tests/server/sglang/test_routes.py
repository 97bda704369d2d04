from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import tiny
from tests.server import scripted as script
from tests.server.helpers import complete, open_sequences, paused, post, streamed
from tests.servers import wait_until

GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 16}


def generate(server, **fields):
    return post(server, "/generate", **{"sampling_params": GREEDY} | fields)


def test_what_gen_sends_gives_the_completion(server):
    unset = {"stop": [], "stop_token_ids": [], "stop_regex": [], "regex": None, "json_schema": None}
    neutral = {"min_new_tokens": 0, "n": 1, "top_p": 1.0, "top_k": -1, "min_p": 0.0}
    neutral |= {"frequency_penalty": 0.0, "spaces_between_special_tokens": True}
    reply = generate(
        server, text="Hello world", rid="mine", sampling_params=GREEDY | unset | neutral
    )

    [expected] = complete(server)["choices"]
    assert (reply["text"], reply["output_ids"]) == (expected["text"], expected["token_ids"])
    meta = reply["meta_info"]
    assert (meta["id"], meta["finish_reason"]) == ("mine", {"type": "length", "length": 16})
    assert meta["spec_accept_length"] == 16 / meta["spec_verify_ct"] > 1


def test_a_batch_is_a_flat_list_with_parameters_for_each_prompt(server):
    each = [GREEDY | {"n": 2}, GREEDY | {"max_new_tokens": 3}]
    fields = {"input_ids": [[5, 6], [7]], "sampling_params": each, "rid": ["a", "b"]}
    replies = generate(server, **fields)
    last_chunks = {chunk["index"]: chunk for chunk in streamed(server, "/generate", **fields)}

    assert [(r["meta_info"]["id"], len(r["output_ids"])) for r in replies] == [
        ("a", 16),
        ("a", 16),
        ("b", 3),
    ]
    assert [last_chunks[i]["text"] for i in range(3)] == [reply["text"] for reply in replies]


def test_logprobs_are_triples_from_the_start_asked_for(server, tokenizer):
    prompt = "The sky is blue, and the quick brown fox"
    ids = tokenizer.encode(prompt)
    expected = complete(server, prompt, echo=True, logprobs=0)["choices"][0]["logprobs"]
    asked = {"logprob_start_len": 3, "top_logprobs_num": 2, "token_ids_logprob": [9, ids[4]]}
    meta = generate(
        server, text=prompt, return_logprob=True, return_text_in_logprobs=True, **asked
    )["meta_info"]

    assert meta["input_token_logprobs"][0] == [None, ids[3], expected["tokens"][3]]
    triples = meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]
    assert [triple[0] for triple in triples] == expected["token_logprobs"][4:]
    assert [top[0] for top in meta["output_top_logprobs"]] == meta["output_token_logprobs"]
    assert meta["input_top_logprobs"][0] is None and len(meta["input_top_logprobs"][1]) == 2
    assert meta["input_token_ids_logprobs"][1][1] == meta["input_token_logprobs"][1]


def test_what_select_sends_only_scores(server):
    nothing = {"max_new_tokens": 0, "temperature": 0}
    reply = generate(server, text="The sky is", sampling_params=nothing)
    assert (reply["text"], reply["meta_info"]["finish_reason"]["type"]) == ("", "length")

    [scored] = generate(server, input_ids=[[5, 6, 7]], sampling_params=nothing, return_logprob=True)
    assert [triple[1] for triple in scored["meta_info"]["input_token_logprobs"]] == [5, 6, 7]
    assert scored["meta_info"]["output_token_logprobs"] == []


def test_a_stream_only_grows(server):
    fields = {"text": "Hello", "return_logprob": True, "logprob_start_len": 0}
    fields["sampling_params"] = GREEDY | {"max_new_tokens": 200}
    whole = generate(server, **fields)
    chunks = streamed(server, "/generate", **fields)

    assert all(whole["text"].startswith(chunk["text"]) for chunk in chunks)
    assert all(chunk["meta_info"]["finish_reason"] is None for chunk in chunks[:-1])
    assert (chunks[-1]["text"], chunks[-1]["output_ids"]) == (whole["text"], whole["output_ids"])
    for key in ("input_token_logprobs", "output_token_logprobs", "finish_reason"):
        assert chunks[-1]["meta_info"][key] == whole["meta_info"][key]


def test_a_stream_can_be_incremental(scripted):
    chunks = streamed(scripted, "/generate", text="Hello")
    assert "".join(chunk["text"] for chunk in chunks) == "".join(script.PIECES[:-1])
    assert chunks[-1]["meta_info"]["finish_reason"] == {"type": "stop", "matched": tiny.EOS_ID}


@pytest.mark.parametrize("token", [0, 77])
def test_the_stop_token_is_reported(server, token):
    sampling = {"logit_bias": {str(token): 100}, "stop_token_ids": [token]}
    reason = generate(server, text="Hi", sampling_params=sampling)["meta_info"]["finish_reason"]
    assert reason == {"type": "stop", "matched": token}


def test_the_repetition_penalty_spares_the_prompt(server):
    prompt = list(range(200, 400)) + list(range(150))
    sampling = GREEDY | {"max_new_tokens": 1, "repetition_penalty": 1000}
    penalized = complete(server, prompt, max_tokens=1, repetition_penalty=1000)
    spared = generate(server, input_ids=prompt, sampling_params=sampling)
    plain = complete(server, prompt, max_tokens=1)
    assert spared["output_ids"] == plain["choices"][0]["token_ids"]
    assert spared["output_ids"] != penalized["choices"][0]["token_ids"]


def test_requests_are_aborted_by_id_and_hold_up_a_flush(server):
    with ThreadPoolExecutor() as pool, paused(server):
        a, b = (pool.submit(generate, server, text="Hello", rid=id) for id in "ab")
        wait_until(lambda: open_sequences(server) == 2, "both wait")
        assert server.http.post("/flush_cache").status_code == 400

        assert server.http.post("/abort_request", json={"rid": "a"}).status_code == 200
        assert a.result()["meta_info"]["finish_reason"]["type"] == "abort"
        assert open_sequences(server) == 1
        server.http.post("/abort_request", json={"abort_all": True})
        assert b.result()["meta_info"]["finish_reason"]["type"] == "abort"


def test_a_flush_empties_the_cache(server):
    def cached():
        return generate(server, input_ids=list(range(200, 300)))["meta_info"]["cached_tokens"]

    cached()
    assert cached() > 0
    assert server.http.get("/flush_cache").status_code == 200
    assert cached() == 0


def test_the_server_describes_itself_but_for_its_keys(server, scripted, tiny_llama):
    for path in ("/get_model_info", "/model_info"):
        assert server.http.get(path).json()["model_path"] == str(tiny_llama)
    for path in ("/get_server_info", "/server_info"):
        response = scripted.http.get(path)
        assert response.json()["stream_interval"] == 2
        assert response.json()["max_total_num_tokens"] >= 512
        assert "sk-" not in response.text
        assert not response.json().keys() & {"ssl_keyfile_password", "otlp_traces_endpoint"}
