"""What is refused, and what an accepted request is turned into."""

import json
import math

import pytest

from surefoot import ConfigError, InvalidRequest, SamplingParams
from surefoot.frontend.requests.inputs import Request, request_for
from surefoot.frontend.text.template import Chat, read_template
from surefoot.frontend.text.tokenizer import Tokenizer
from tests import tiny
from tests.frontend.helpers import byte_level, processor, sentencepiece, state_of

V = tiny.VOCAB_SIZE
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("n", n) for n in (0, 10**9, 1.5, True, "2")],
        *[("temperature", t) for t in (-1, math.nan, math.inf, "hot", 10**400)],
        *[("logit_bias", b) for b in ({V: 1}, {"-1": 1}, {"x": 1}, {1: math.nan}, {1: "a"}, [1])],
        *[("stop", s) for s in ("", [1], ["a"] * 257, "a" * 1025, "\ud83c", 5)],
        *[("stop_token_ids", ids) for ids in ([V + 5], [-1], [1.0], "12")],
        *[("allowed_token_ids", ids) for ids in ([], [V])],
        *[("logprobs", k) for k in (-2, -1, 21, V + 1)],
        ("prompt_logprobs", 21),
        ("token_ids_logprob", [V]),
        ("best_of", 0),
        ("length_penalty", math.inf),
        ("top_k", 0.5),
        ("top_p", 1.1),
        ("min_p", -0.1),
        ("seed", 1.5),
        ("presence_penalty", 2.5),
        ("repetition_penalty", 0),
        ("max_tokens", -1),
        ("min_tokens", 17),
        ("truncate_prompt_tokens", 0),
        ("ignore_eos", "yes"),
        ("output_kind", "delta"),
        ("structured_outputs", {"regex": "a"}),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_parameter_is_refused_by_name(field, value):
    with pytest.raises(InvalidRequest, match=field) as refusal:
        state_of(**{field: value})
    assert refusal.value.param == field


def test_parameters_are_checked_and_copied_when_they_are_submitted():
    params = SamplingParams(stop=["a"])
    [accepted] = processor().process([Request("x", params)], 0)
    params.stop.append("b")
    params.top_k = 0.5
    assert accepted.params.stop == ["a"]
    with pytest.raises(InvalidRequest, match="top_k"):
        processor().process([Request("x", params)], 0)


def test_extreme_values_are_folded_into_the_engines_ranges():
    state = state_of(temperature=1e-40, top_k=2**31, seed=2**64 + 5, logit_bias={"3": -math.inf})
    sampling = state.submit.sampling
    assert (sampling.temperature, sampling.top_k, sampling.seed) == (0, 0, 5)
    assert state.submit.constraints.logit_bias == {3: -100}
    wrapping = state_of(seed=-2, n=3)
    seeds = [wrapping.submit_for(sample, 0, 0).sampling.seed for sample in wrapping.samples]
    assert seeds == [2**64 - 2, 2**64 - 1, 0]


def test_unseeded_requests_repeat_only_under_an_engine_seed():
    def seeds(**config):
        states = processor(**config).process([Request("x"), Request("x")], 5)
        return [state.submit.sampling.seed for state in states]

    assert seeds(seed=0) == seeds(seed=0)
    assert len({*seeds(seed=0), *seeds(seed=1), *seeds(), *seeds()}) == 8


@pytest.mark.parametrize(
    "prompt", ["", [], [V], [-1], [1.5], ["a"], None, b"ab", "\ud83c", [1] * 512]
)
def test_a_bad_prompt_is_refused(prompt):
    with pytest.raises(InvalidRequest) as refusal:
        state_of(prompt)
    assert refusal.value.param == "prompt"


def test_a_prompt_dict_with_other_keys_is_refused():
    with pytest.raises(InvalidRequest, match="multi_modal_data"):
        request_for({"prompt": "a", "multi_modal_data": {"audio": []}}, SamplingParams(), "")


def test_the_answer_gets_the_room_that_the_prompt_leaves():
    submit = state_of([1] * 510, max_tokens=10**30, min_tokens=50).submit
    assert (submit.max_tokens, submit.min_tokens) == (2, 2)
    assert state_of([1] * 500, max_tokens=None).submit.max_tokens == 12
    assert state_of([1] * 512, max_tokens=0).submit.max_tokens == 0


def test_a_hopeless_prompt_is_refused_without_tokenizing_it(monkeypatch):
    monkeypatch.setattr(Tokenizer, "encode", None)
    with pytest.raises(InvalidRequest, match="maximum context length is 512"):
        state_of("word " * 2_000_000)


def test_truncation_keeps_the_tail_of_the_whole_texts_tokens():
    text = "".join(f"The sky is {i}. " for i in range(5000))
    tokens = byte_level().encode(text)
    assert state_of(text, truncate_prompt_tokens=9).prompt_token_ids == tokens[-9:]
    assert (
        state_of(text, truncate_prompt_tokens=-1, max_tokens=12).prompt_token_ids == tokens[-500:]
    )


def test_a_bad_word_is_barred_with_and_without_a_space():
    expected = [byte_level().encode("sky"), byte_level().encode(" sky")]
    assert state_of(bad_words=["sky"]).submit.constraints.bad_words == sorted(expected)


@pytest.mark.parametrize("special", [None, True, False])
def test_a_chat_has_exactly_one_bos(special):
    request = Request(Chat(HELLO), add_special_tokens=special)
    tokens = processor(sentencepiece()).process([request], 0)[0].prompt_token_ids
    assert tokens[0] == 1 and tokens.count(1) == 1


def test_text_parts_and_the_developer_role_render_as_plain_messages_do():
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Hello"}]}]
    plain = [{"role": "system", "content": "Hello"}]
    expected = tiny.tokenizer().apply_chat_template(
        plain, tokenize=False, add_generation_prompt=True
    )
    assert byte_level().render(Chat(parts)) == expected


def test_tools_and_earlier_calls_reach_the_template():
    call = {"function": {"name": "f", "arguments": '{"city": "Paris"}'}}
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}]
    text = byte_level().render(Chat(messages, tools=[{"function": {"name": "weather"}}]))
    assert '"weather"' in text and '"arguments": {"city": "Paris"}' in text


def test_a_final_message_can_be_continued():
    messages = [*HELLO, {"role": "assistant", "content": "The sky"}]
    assert byte_level().render(Chat(messages, continue_final_message=True)).endswith("\nThe sky")


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        (Chat([]), "at least one"),
        (Chat(["Hello"]), "role"),
        (Chat([{"role": "user", "content": [{"type": "image_url"}]}]), "image_url"),
        (Chat([{"role": "user", "content": 5}]), "text"),
        (Chat([{"role": "user", "content": "\ud83c"}]), "surrogate"),
        (Chat([{"role": "assistant", "tool_calls": [1]}]), "function"),
        (Chat(HELLO, chat_template="{{ raise_exception('Take turns') }}"), "Take turns"),
        (Chat(HELLO, chat_template_kwargs={"tokenize": True}), "tokenize"),
    ],
)
def test_a_bad_chat_is_refused_with_its_cause(chat, cause):
    with pytest.raises(InvalidRequest, match=cause):
        state_of(chat)


def test_a_model_without_a_template_says_how_to_supply_one(monkeypatch):
    monkeypatch.setattr(byte_level().hf, "chat_template", None)
    with pytest.raises(InvalidRequest, match="--chat-template"):
        state_of(Chat(HELLO))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_is_read_from_a_file_however_it_was_saved(tmp_path, encoding):
    source = "{%- generation %}é\n{% endgeneration %}"
    (tmp_path / "t.jinja").write_text(source, encoding, newline="\r\n")
    (tmp_path / "t.JSON").write_text(json.dumps({"chat_template": source}), encoding)
    for given in (source, tmp_path / "t.jinja", tmp_path / "t.JSON"):
        assert read_template(str(given)) == source


@pytest.mark.parametrize(
    ("given", "cause"), [("missing.jinja", "Cannot read"), ("{% if %}", "line 1")]
)
def test_a_bad_template_is_refused_at_start(given, cause):
    with pytest.raises(ConfigError, match=cause):
        read_template(given)
