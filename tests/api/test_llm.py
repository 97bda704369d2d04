import json
import logging
import math
import shutil
import signal

import pytest
import torch

from surefoot import (
    LLM,
    ConfigError,
    Counter,
    EngineUnavailable,
    Gauge,
    Histogram,
    InvalidRequest,
    SamplingParams,
    TextPrompt,
    TokensPrompt,
    Vector,
)
from surefoot.engine.engine import Engine
from surefoot.frontend.requests.outputs import best
from tests import tiny
from tests.frontend.helpers import SMALL, essence, totals

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


def one(llm, prompt="The sky is", **params):
    [output] = llm.generate(prompt, SamplingParams(**params), use_tqdm=False)
    return output


def test_prompts_are_taken_in_each_of_vllms_forms(llm):
    ids = llm.get_tokenizer().encode("The sky is")
    outputs = llm.generate(
        ["The sky is", TextPrompt(prompt="The sky is"), TokensPrompt(prompt_token_ids=ids)], GREEDY
    )
    outputs += llm.generate(ids, GREEDY) + llm.generate(
        prompt_token_ids=[ids], sampling_params=GREEDY
    )
    assert [essence(output) for output in outputs] == [essence(outputs[0])] * 5
    [sample] = outputs[0].outputs
    assert (len(sample.token_ids), sample.finish_reason) == (24, "length")
    assert sample.text == llm.get_tokenizer().decode(sample.token_ids, skip_special_tokens=True)
    assert llm.generate([]) == []


def test_outputs_come_in_order_with_a_progress_bar(llm, capsys):
    lengths = [30 - i for i in range(30)]  # More than the engine is given at once.
    params = [SamplingParams(max_tokens=length, ignore_eos=True) for length in lengths]
    outputs = llm.generate(["Hello"] * 30, params)
    assert [len(output.outputs[0].token_ids) for output in outputs] == lengths
    assert "30/30" in capsys.readouterr().err


def test_chat_applies_the_template(llm):
    messages = [{"role": "user", "content": "Hello"}]
    text = llm.get_tokenizer().apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    outputs = llm.chat(messages, GREEDY) + llm.chat([messages, messages], GREEDY)
    assert list(map(essence, outputs)) == [essence(llm.generate(text, GREEDY)[0])] * 3


def test_sample_i_is_the_request_with_seed_plus_i(llm):
    samples = one(llm, n=9, seed=40).outputs  # One more than can run at once.
    assert [s.token_ids for s in samples] == [
        one(llm, seed=40 + i).outputs[0].token_ids for i in range(9)
    ]


def test_best_of_keeps_the_likeliest(llm):
    drawn = one(llm, n=5, seed=1, logprobs=0).outputs
    drawn.sort(key=lambda sample: -sample.cumulative_logprob / len(sample.token_ids))
    output = one(llm, n=2, best_of=5, seed=1)
    assert [(s.index, s.token_ids, s.logprobs) for s in output.outputs] == [
        (i, drawn[i].token_ids, None) for i in range(2)
    ]
    assert output.num_generated_tokens == sum(len(sample.token_ids) for sample in drawn)


def test_logprobs_match_transformers(llm, tiny_llama):
    from transformers import AutoModelForCausalLM

    output = one(llm, seed=3, logprobs=2, prompt_logprobs=2, token_ids_logprob=[5], ignore_eos=True)
    tokens = output.prompt_token_ids + output.outputs[0].token_ids
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny_llama)(torch.tensor([tokens])).logits[0]

    first, *positions = output.prompt_logprobs + output.outputs[0].logprobs
    assert first is None
    for token, position, row in zip(
        tokens[1:], positions, logits.log_softmax(-1)[:-1], strict=True
    ):
        assert next(iter(position)) == token and 5 in position
        assert [id for id, _ in best(position, 2)] == row.topk(2).indices.tolist()
        for id, entry in position.items():
            assert entry.logprob == pytest.approx(row[id].item(), abs=1e-3)
            assert entry.decoded_token == llm.get_tokenizer().decode([id])


def test_a_prompt_can_be_scored_without_generating(llm):
    prompt = list(range(10, 80))
    whole = one(llm, prompt, max_tokens=0, prompt_logprobs=1)
    assert (whole.outputs[0].token_ids, whole.outputs[0].finish_reason) == ([], "length")
    for start in (40, 69, 500):
        part = one(llm, prompt, max_tokens=0, prompt_logprobs=1, score_from=start).prompt_logprobs
        assert part == [None] * min(start + 1, 70) + whole.prompt_logprobs[start + 1 :]


def test_usage_and_logprobs_end_at_a_stop_string(llm):
    settings = {"temperature": 0, "logprobs": 0, "allowed_token_ids": range(40, 90)}
    free = one(llm, **settings).outputs[0]
    stop = free.text[5:8]
    output = one(llm, stop=stop, **settings)
    sample, count = output.outputs[0], free.text.index(stop) + 3  # One character per token.
    assert (sample.text, sample.token_ids) == (free.text[: count - 3], free.token_ids[:count])
    assert (sample.logprobs, output.num_generated_tokens) == (free.logprobs[:count], count)


def test_the_cache_is_reported_and_can_be_reset(llm):
    prompt = list(range(100, 170))
    assert [one(llm, prompt).num_cached_tokens for _ in range(2)] == [0, 69]
    assert one(llm, {"prompt_token_ids": prompt, "cache_salt": "other"}).num_cached_tokens == 0
    llm.reset_prefix_cache()
    assert one(llm, prompt).num_cached_tokens == 0


def test_one_invalid_prompt_refuses_the_call_before_anything_runs(llm):
    before = totals(llm).prompt_tokens
    with pytest.raises(InvalidRequest, match="Prompt 1: The prompt is empty"):
        llm.generate(["Hello", ""])
    assert totals(llm).prompt_tokens == before


def test_a_request_that_fails_while_running_loses_no_other(llm):
    hopeless = SamplingParams(allowed_token_ids=[2], min_tokens=3)
    failed, fine = llm.generate(["Hello", "Hello"], [hopeless, GREEDY])
    assert failed.error and failed.outputs[0].finish_reason == "error"
    assert essence(fine) == essence(llm.generate("Hello", GREEDY)[0])


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_leaves_it_usable(llm, monkeypatch, caplog, presses):
    expected, step = essence(llm.generate("Hello", GREEDY)[0]), Engine.step
    caplog.set_level(logging.INFO, "surefoot")

    def interrupted_step(self, announce):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        return step(self, announce)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "step", interrupted_step)
        llm.generate(["Hello"] * 20, GREEDY)
    signal.signal(signal.SIGINT, handler)

    assert essence(llm.generate("Hello", GREEDY)[0]) == expected
    assert ("ready again" in caplog.text) == (presses == 2), "only a second press costs a reload"
    assert totals(llm).kv_cache_usage_perc == 0


def test_a_seeded_script_repeats_and_a_closed_engine_says_so(tiny_llama):
    runs = []
    for _ in range(2):
        with LLM(tiny_llama, seed=5, **SMALL) as llm:
            runs.append([one(llm).outputs[0].token_ids for _ in range(2)])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]
    with pytest.raises(EngineUnavailable, match="closed"):
        llm.generate("Hello")


def test_two_engines_without_a_seed_sample_differently(tiny_llama):
    texts = []
    for _ in range(2):
        with LLM(tiny_llama, **SMALL) as fresh:
            texts.append(one(fresh, max_tokens=40, ignore_eos=True).outputs[0].text)
    assert texts[0] != texts[1]


def test_padding_ids_are_never_sampled_though_the_model_favours_them():
    with LLM(tiny.shared("llama", vocab_padding=48), **SMALL) as llm:
        output = one(llm, temperature=2, seed=0, max_tokens=300, ignore_eos=True, logprobs=1)
    [sample] = output.outputs
    assert max(sample.token_ids) < tiny.VOCAB_SIZE
    assert any(best(position, 1)[0][0] >= tiny.VOCAB_SIZE for position in sample.logprobs)


def test_each_eos_id_of_the_generation_config_ends_a_reply(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [70, 71]}))
    with LLM(model, **SMALL) as llm:
        for id in (70, 71, tiny.EOS_ID):
            [sample] = one(llm, logit_bias={id: 100}).outputs
            assert (sample.token_ids, sample.text, sample.finish_reason) == ([id], "", "stop")


def test_a_pool_sized_in_bytes_bounds_the_context(tiny_llama):
    page = 2 * 32 * 2 * 2 * 16 * 4  # Keys and values, tokens, layers, heads, their width, float32.
    with LLM(tiny_llama, kv_cache_memory_bytes=3 * page - 1, device="reference") as llm:
        assert one(llm, [70] * 60, ignore_eos=True).outputs[0].num_tokens == 4
        with pytest.raises(InvalidRequest, match=r"is 64 tokens.*--kv-cache-memory-bytes"):
            one(llm, [70] * 64)
    for size, cause in ((page - 1, "Raise"), (2**60, "Lower")):
        with pytest.raises(ConfigError, match=f"{cause} --kv-cache-memory-bytes"):
            LLM(tiny_llama, kv_cache_memory_bytes=size, device="reference")


def test_metrics_have_vllms_names_and_shapes(llm):
    def read():
        return {metric.name: metric for metric in llm.get_metrics()}

    before = read()
    one(llm, [70] * 3, max_tokens=7, ignore_eos=True)
    after = read()

    tokens, lengths = "vllm:generation_tokens", "vllm:request_generation_tokens"
    assert isinstance(after[tokens], Counter) and after[tokens].value == before[tokens].value + 7
    assert after["vllm:num_requests_running"] == Gauge(
        "vllm:num_requests_running", after[tokens].labels, 0
    )
    old, new = before[lengths], after[lengths]
    assert isinstance(new, Histogram) and (new.count, new.sum) == (old.count + 1, old.sum + 7)
    added = [new.buckets[bound] - old.buckets[bound] for bound in ("5.0", "10.0", "+Inf")]
    assert added == [0, 1, 1]
    by_position = after["vllm:spec_decode_num_accepted_tokens_per_pos"]
    assert isinstance(by_position, Vector)
    assert sum(by_position.values) == after["vllm:spec_decode_num_accepted_tokens"].value


def test_minus_one_logprobs_lists_the_whole_vocabulary(tiny_llama):
    with LLM(tiny_llama, max_logprobs=-1, **SMALL) as llm:
        output = one(llm, max_tokens=1, logprobs=-1, prompt_logprobs=-1)
    for position in (output.prompt_logprobs[1], output.outputs[0].logprobs[0]):
        assert len(best(position, -1)) == tiny.VOCAB_SIZE
        assert sum(math.exp(entry.logprob) for entry in position.values()) == pytest.approx(1, 1e-4)
