from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import tiny
from tests.server.helpers import HELLO, complete, streamed

SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 40}


def first(reply):
    return reply["choices"][0]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_openai_client_streams_several_choices(server, tokenizer):
    client = server.openai()
    options = {"model": client.models.list().data[0].id, "prompt": "Hello", "n": 3, **SAMPLED}
    whole = client.completions.create(**options, extra_body={"return_token_ids": True})
    texts, endings = [""] * 3, [[], [], []]
    for chunk in client.completions.create(**options, stream=True):
        [choice] = chunk.choices
        texts[choice.index] += choice.text
        endings[choice.index] += filter(None, [choice.finish_reason])

    assert whole.id.startswith("cmpl-") and whole.system_fingerprint == chunk.system_fingerprint
    assert len(set(texts)) == 3
    for choice in whole.choices:
        assert choice.text == texts[choice.index]
        assert choice.text == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
        assert endings[choice.index] == [choice.finish_reason]


def test_every_form_of_prompt_means_the_same(server, tokenizer):
    texts = ["Hello world", "The sky is"]
    ids = [tokenizer.encode(text) for text in texts]
    alone = [first(complete(server, text))["token_ids"] for text in texts]

    assert first(complete(server, ids[0]))["token_ids"] == alone[0]
    for batch in (texts, ids):
        reply = complete(server, batch, n=2)
        assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
        assert [choice["token_ids"] for choice in reply["choices"]] == [alone[0]] * 2 + [
            alone[1]
        ] * 2
        assert reply["usage"]["prompt_tokens"] == len(ids[0]) + len(ids[1])
        assert reply["usage"]["completion_tokens"] == 4 * 16


def test_logprobs_are_those_of_transformers(server, tiny_llama):
    import torch
    from transformers import AutoModelForCausalLM

    prompt = tiny.CORPUS[:250]  # Several chunks of prefill.
    choice = first(complete(server, prompt, echo=True, logprobs=3, prompt_logprobs=1))
    ids = choice["prompt_token_ids"] + choice["token_ids"]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny_llama)(torch.tensor([ids])).logits[0]
    expected = logits.log_softmax(-1)[:-1]

    scores = choice["logprobs"]
    assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
    own = expected[range(len(expected)), ids[1:]].tolist()
    assert scores["token_logprobs"][1:] == pytest.approx(own, abs=1e-3)
    best = [max(top.values()) for top in scores["top_logprobs"][1:]]
    assert best == pytest.approx(expected.max(-1).values.tolist(), abs=1e-3)
    assert choice["text"].startswith(prompt)
    for token, offset in zip(scores["tokens"], scores["text_offset"], strict=True):
        assert offset >= len(prompt) or choice["text"].startswith(token, offset)
    assert choice["prompt_logprobs"][0] is None
    for id, position, value in zip(ids[1:], choice["prompt_logprobs"][1:], own, strict=False):
        assert position[str(id)]["logprob"] == pytest.approx(value, abs=1e-3)
        assert len(position) == (1 if position[str(id)]["rank"] == 1 else 2)


def test_streamed_echo_and_logprobs_join_to_the_unstreamed(server):
    fields = {"prompt": ["Hello world", "안녕 🙂"], "n": 2, "echo": True, "logprobs": 2, **SAMPLED}
    whole = complete(server, **fields)
    options = {"include_usage": True}
    *chunks, last = streamed(
        server, "/v1/completions", **fields, ignore_eos=True, stream_options=options
    )

    for choice in whole["choices"]:
        parts = [first(chunk) for chunk in chunks if first(chunk)["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        for key, values in choice["logprobs"].items():
            assert [value for part in parts for value in part["logprobs"][key]] == values
    assert last["choices"] == []
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


def test_a_prompt_can_be_scored_without_generating(server):
    reply = complete(server, "The sky is blue", max_tokens=0, echo=True, logprobs=1)

    scores = first(reply)["logprobs"]["token_logprobs"]
    assert first(reply)["text"] == "The sky is blue"
    assert len(scores) == reply["usage"]["prompt_tokens"]
    assert scores[0] is None and all(score < 0 for score in scores[1:])
    assert reply["usage"]["completion_tokens"] == 0


def test_usage_counts_cached_and_drafted_tokens(server):
    prompt = list(range(10, 110))
    cold, warm, salted = (
        complete(server, prompt, max_tokens=60, cache_salt=salt)["usage"] for salt in "aab"
    )

    assert cold["prompt_tokens_details"]["cached_tokens"] == 0
    assert warm["prompt_tokens_details"]["cached_tokens"] >= 64
    assert salted["prompt_tokens_details"]["cached_tokens"] == 0
    assert 0 < cold["completion_tokens_details"]["accepted_prediction_tokens"] < 60
    assert cold["completion_tokens_details"]["rejected_prediction_tokens"] > 0


def test_continuous_usage_grows_with_the_tokens(server):
    options = {"continuous_usage_stats": True}
    chunks = streamed(
        server, "/v1/completions", prompt="Hi", stream_options=options, return_token_ids=True
    )
    total = 0
    for chunk in chunks:
        total += len(first(chunk)["token_ids"])
        assert chunk["usage"]["completion_tokens"] == total


def test_continuous_usage_starts_a_chat_at_zero_and_obeys_a_refusal_of_usage(server):
    def chunks(include_usage):
        options = {"continuous_usage_stats": True, "include_usage": include_usage}
        fields = {"max_tokens": 9, "ignore_eos": True, "logprobs": True, "stream_options": options}
        return streamed(server, "/v1/chat/completions", messages=HELLO, **fields)

    *counts, total = [chunk["usage"]["completion_tokens"] for chunk in chunks(True)]
    assert counts == sorted(set(counts)) and (counts[0], counts[-1], total) == (0, 9, 9)
    assert not any("usage" in chunk for chunk in chunks(False))


def test_prompt_logprobs_are_null_unless_asked_for(server):
    assert first(complete(server))["prompt_logprobs"] is None
    refusal = server.http.post("/v1/completions", json={"prompt": "Hi", "prompt_logprobs": -1})
    assert refusal.status_code == 400 and "--max-logprobs" in refusal.text


def test_beam_search_gives_distinct_choices_best_first_whole_or_streamed(server):
    fields = {"use_beam_search": True, "n": 3, "max_tokens": 6, "ignore_eos": True}
    reply = complete(server, "Hi", logprobs=1, **fields)
    totals = [sum(choice["logprobs"]["token_logprobs"]) for choice in reply["choices"]]
    assert totals == sorted(set(totals), reverse=True) and len(totals) == 3
    assert reply["usage"]["completion_tokens"] == 18

    chunks = streamed(server, "/v1/completions", prompt="Hi", **fields)
    assert [first(chunk)["text"] for chunk in chunks] == [c["text"] for c in reply["choices"]]
    chat = server.http.post("/v1/chat/completions", json={"messages": HELLO, **fields}).json()
    assert len({choice["message"]["content"] for choice in chat["choices"]}) > 1


def test_a_request_among_others_gives_the_same_bits(server):
    alone = first(complete(server, logprobs=2, **SAMPLED))
    others = [{"prompt": "Once " * i, "top_k": 2**31, "temperature": 1} for i in range(1, 16)]
    with ThreadPoolExecutor(16) as pool:
        requests = [*others[:8], {"logprobs": 2, **SAMPLED}, *others[8:]]
        replies = list(pool.map(lambda fields: complete(server, **fields), requests))
    assert first(replies[8]) == alone


def test_requests_without_a_seed_vary(server):
    assert len({first(complete(server, temperature=1))["text"] for _ in range(4)}) > 1


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-4},
        {"temperature": 1e-40},
        {"temperature": 1, "top_p": 1e-4},
        {"temperature": 1, "top_k": 1},
        {"temperature": 1, "min_p": 1},
    ],
)
def test_the_narrowest_sampling_is_greedy(server, fields):
    greedy = first(complete(server, max_tokens=8))
    assert first(complete(server, max_tokens=8, seed=1, **fields)) == greedy


@pytest.mark.parametrize(
    "fields",
    [
        *({"top_k": top_k} for top_k in (tiny.VOCAB_SIZE + 1, 2**31, -1)),
        {"seed": 2**64 + 5},
        dict.fromkeys(("n", "stop", "stream", "echo", "suffix", "skip_special_tokens")),
        {"user": "me", "use_beam_search": False, "priority": -3},
    ],
)
def test_what_means_nothing_changes_nothing(server, fields):
    assert first(complete(server, **SAMPLED | fields)) == first(complete(server, **SAMPLED))


@pytest.mark.parametrize(
    "fields", [{"frequency_penalty": -2}, {"presence_penalty": -2}, {"repetition_penalty": 0.2}]
)
def test_negative_penalties_bring_repeats(server, fields):
    plain = first(complete(server, max_tokens=100))["token_ids"]
    repeating = first(complete(server, max_tokens=100, **fields))["token_ids"]
    assert len(set(repeating)) < len(set(plain))


def test_tokens_can_be_favoured_and_barred(server, tokenizer):
    assert set(first(complete(server, logit_bias={"77": 100}))["token_ids"]) == {77}
    assert set(first(complete(server, allowed_token_ids=[70, 71]))["token_ids"]) <= {70, 71}
    [letter] = tokenizer.encode("q")
    barred = complete(server, logit_bias={str(letter): 100}, bad_words=["q"])
    assert letter not in first(barred)["token_ids"]


def test_the_end_of_text_can_be_put_off_and_shown(server):
    eager = {"logit_bias": {str(tiny.EOS_ID): 100}}
    late = first(complete(server, ignore_eos=False, min_tokens=10, **eager))
    assert (len(late["token_ids"]), late["finish_reason"], late["stop_reason"]) == (
        11,
        "stop",
        None,
    )
    assert first(complete(server, max_tokens=2, **eager))["text"] == ""
    shown = complete(server, max_tokens=2, skip_special_tokens=False, **eager)
    assert first(shown)["text"] == tiny.EOS * 2
    by_id = first(complete(server, logit_bias={"77": 100}, stop_token_ids=[77]))
    assert (by_id["token_ids"], by_id["stop_reason"], by_id["matched_stop"]) == ([77], 77, 77)


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"stop": "qzj"}, "안녕 🙂 qz ", "stop"),
        ({"stop": ["qzx"]}, "안녕 🙂 qz qzj qz", "stop"),
        ({"stop_regex": "q.j"}, "안녕 🙂 qz ", "stop"),
        ({"stop": "qzj", "include_stop_str_in_output": True}, "안녕 🙂 qz qzj", "stop"),
        ({"stop": "qzj", "no_stop_trim": True}, "안녕 🙂 qz qzj", "stop"),
    ],
)
def test_no_part_of_a_stop_is_streamed(server, fields, text, reason):
    fields = {"prompt": "Hi", "guided_choice": ["안녕 🙂 qz qzj qz"], "max_tokens": 50, **fields}
    parts = [first(chunk) for chunk in streamed(server, "/v1/completions", **fields)]
    assert "".join(part["text"] for part in parts) == text
    assert parts[-1]["finish_reason"] == reason


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_choice": ["true"]},
        {"guided_regex": "true", "guided_decoding_backend": "outlines"},
        {"guided_json": {"const": True}},
        {"guided_grammar": 'root ::= "true"'},
        {"regex": "true"},
        {"ebnf": 'root ::= "true"'},
        {"json_schema": '{"const": true}'},
        {"structured_outputs": {"choice": ["true"]}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": True}}}},
        {"response_format": {"type": "text"}, "regex": "true"},
    ],
)
def test_each_spelling_of_a_constraint_binds(server, fields):
    choice = first(complete(server, ignore_eos=False, **fields))
    assert (choice["text"].strip(), choice["finish_reason"]) == ("true", "stop")


def test_a_structural_tag_binds_after_its_trigger(server, tokenizer):
    [trigger] = tokenizer.encode("@")
    structure = {"begin": "@(", "schema": {"const": 7}, "end": ")"}
    tag = {"type": "structural_tag", "structures": [structure], "triggers": ["@"]}
    reply = complete(server, response_format=tag, logit_bias={str(trigger): 100})
    assert first(reply)["text"].startswith("@(7)")


def test_output_ends_at_the_context_limit(server):
    for limit in (None, 10**30):
        reply = complete(server, [7] * 510, max_tokens=limit)
        assert (reply["usage"]["total_tokens"], first(reply)["finish_reason"]) == (512, "length")


def test_a_long_prompt_can_be_truncated(server):
    reply = complete(server, [7] * 600 + [8, 9], truncate_prompt_tokens=3)
    assert first(reply)["prompt_token_ids"] == [7, 8, 9]


def test_more_samples_than_may_run_are_served_in_turns(server):
    assert len(complete(server, n=9, temperature=1)["choices"]) == 9


@pytest.mark.parametrize("stream", [False, True])
def test_best_of_returns_the_likeliest(server, stream):
    samples = complete(server, n=4, logprobs=0, **SAMPLED)["choices"]
    likeliest = max(samples, key=lambda sample: sum(sample["logprobs"]["token_logprobs"]))
    if stream:
        fields = {"prompt": "Hello world", "ignore_eos": True, **SAMPLED}
        [reply] = streamed(server, "/v1/completions", best_of=4, **fields)
    else:
        reply = complete(server, best_of=4, **SAMPLED)
        assert reply["usage"]["completion_tokens"] == 4 * 40
    assert [choice["text"] for choice in reply["choices"]] == [likeliest["text"]]


def test_ids_can_be_chosen_and_shown(server):
    assert complete(server, request_id="mine")["id"] == "cmpl-mine"
    assert complete(server, rid="mine")["id"] == "mine"
    choice = first(complete(server, logprobs=0, return_tokens_as_token_ids=True))
    assert choice["logprobs"]["tokens"] == [f"token_id:{id}" for id in choice["token_ids"]]
