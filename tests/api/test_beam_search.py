import pytest
import torch

from surefoot import (
    BeamSearchParams,
    InvalidRequest,
    SamplingParams,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)
from tests import tiny

PROMPT = [70, 71, 72]


@pytest.fixture(scope="module")
def oracle(tiny_llama):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(tiny_llama)


def search(llm, prompt=PROMPT, **params):
    return llm.generate(prompt, SamplingParams(use_beam_search=True, **params), False)[0].outputs


@pytest.mark.parametrize("width", [2, 5, 10])  # The last is more than the engine runs at once.
def test_the_beams_are_those_of_transformers(llm, oracle, width):
    tokenizer = llm.get_tokenizer()
    prompts = [TokensPrompt(prompt_token_ids=PROMPT), TextPrompt(prompt="The sky is")]
    outputs = llm.beam_search(prompts, BeamSearchParams(width, 8, ignore_eos=True))

    for ids, output in zip([PROMPT, tokenizer.encode("The sky is")], outputs, strict=True):
        expected = oracle.generate(
            torch.tensor([ids]),
            num_beams=width,
            num_return_sequences=width,
            max_new_tokens=8,
            length_penalty=0.0,
            eos_token_id=tiny.VOCAB_SIZE,  # Which never comes.
            pad_token_id=0,
            return_dict_in_generate=True,
            output_scores=True,
        )
        beams = output.sequences
        assert [beam.tokens for beam in beams] == expected.sequences.tolist()
        totals = [beam.cum_logprob for beam in beams]
        assert totals == pytest.approx(expected.sequences_scores.tolist(), abs=1e-2)
        assert beams[0].text == tokenizer.decode(beams[0].tokens)
        assert [next(iter(each)) for each in beams[0].logprobs] == beams[0].tokens[len(ids) :]


@pytest.mark.parametrize("penalty", [-1, 0, 1, 3])
def test_beams_that_stop_are_ranked_as_by_a_plain_loop(llm, oracle, penalty):
    width, stops = 3, range(0, tiny.VOCAB_SIZE, 2)
    beams, ended = [(0.0, PROMPT)], []
    for _ in range(10):
        grown = []
        for total, tokens in beams:
            with torch.no_grad():
                top = oracle(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).topk(2 * width)
            for logprob, token in zip(top.values.tolist(), top.indices.tolist(), strict=True):
                (ended if token in stops else grown).append((total + logprob, [*tokens, token]))
        beams = sorted(grown, reverse=True)[:width]
    ranked = sorted(
        ended + beams,
        key=lambda beam: -beam[0] / (len(beam[1]) - (beam[1][-1] in stops)) ** penalty,
    )

    found = search(llm, n=width, max_tokens=10, stop_token_ids=stops, length_penalty=penalty)

    assert [PROMPT + beam.token_ids for beam in found] == [tokens for _, tokens in ranked[:width]]
    assert all((beam.finish_reason == "stop") == (beam.token_ids[-1] in stops) for beam in found)


def test_each_round_computes_one_new_token_per_beam(llm):
    def computed():
        values = {metric.name: metric for metric in llm.get_metrics()}
        return values["vllm:prefix_cache_queries"].value - values["vllm:prefix_cache_hits"].value

    prompt, before = list(range(200, 300)), computed()
    search(llm, prompt, n=4, max_tokens=30, ignore_eos=True)
    assert computed() - before <= len(prompt) + 4 * 29


def test_a_grammar_holds_every_beam_and_may_leave_fewer_than_were_asked_for(llm):
    choices = StructuredOutputsParams(choice=["sky", "goat"])
    beams = search(llm, n=10, structured_outputs=choices)
    assert {(beam.text, beam.finish_reason) for beam in beams} == {
        ("sky", "stop"),
        ("goat", "stop"),
    }
    assert len({tuple(beam.token_ids) for beam in beams}) == len(beams) < 10


def test_sampling_settings_change_nothing_and_best_of_is_the_width(llm):
    expected = [beam.token_ids for beam in search(llm, n=4)]
    found = search(llm, n=2, best_of=4, temperature=0, top_k=1, prompt_logprobs=0)
    assert [beam.token_ids for beam in found] == expected[:2]


def test_a_width_past_the_limit_names_the_flag(llm):
    with pytest.raises(InvalidRequest, match=r"width 11.*--max-logprobs"):
        search(llm, n=11)
