"""Constraints in the real engine, with speculation on."""

import json
import logging
from random import Random

import jsonschema
import pytest

from surefoot import LLM, InvalidRequest, SamplingParams, StructuredOutputsParams
from tests.frontend.helpers import totals
from tests.frontend.structured.support import closed, random_schema

SCHEMAS = [random_schema(Random(case)) for case in range(200)]
PROMPTS = [f"Item {case}: " for case in range(200)]


def constrained(seed=0, temperature=1.0, max_tokens=150, options=None, **fields):
    return SamplingParams(
        seed=seed,
        temperature=temperature,
        max_tokens=max_tokens,
        structured_outputs=StructuredOutputsParams(**fields),
        **options or {},
    )


def generate(llm, params):
    results = llm.generate(PROMPTS[: len(params)], params, use_tqdm=False)
    return [result.outputs[0] for result in results]


def tokens(outputs):
    return [output.token_ids for output in outputs]


@pytest.fixture(scope="module")
def plain(tiny_llama):
    with LLM(tiny_llama, speculation=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def speculating(tiny_llama, tiny_draft):
    with LLM(tiny_llama, speculative_model=tiny_draft, speculative_policy="fixed") as llm:
        yield llm


@pytest.mark.slow
def test_two_hundred_generations_fit_their_schemas(speculating, plain):
    params = [constrained(i, [0, 0.7, 1.5][i % 3], json=s) for i, s in enumerate(SCHEMAS)]

    outputs = generate(speculating, params)

    assert {output.finish_reason for output in outputs} <= {"stop", "length"}
    whole = [(o, s) for o, s in zip(outputs, SCHEMAS, strict=True) if o.finish_reason == "stop"]
    assert len(whole) >= 180
    for output, schema in whole:
        jsonschema.validate(json.loads(output.text), schema)
    assert 0 < sum(o.num_accepted for o in outputs) < sum(o.num_drafted for o in outputs)
    assert tokens(outputs) == tokens(generate(plain, params))


def test_forced_tokens_are_accepted_as_drafts(tiny_llama):
    schema = closed({"a key that the model has never seen": {"type": "boolean"}})
    with LLM(tiny_llama, lookup=False, speculative_policy="fixed") as llm:
        [output] = generate(llm, [constrained(json=schema)])
    jsonschema.validate(json.loads(output.text), schema)
    assert output.num_accepted > len(output.token_ids) / 2
    assert output.num_steps < len(output.token_ids) / 2


def test_drafts_that_json_mode_forbids_are_ordinary_rejections(speculating, plain, caplog):
    # Lookup finds continuations in the prompt that are no JSON.
    prompt = '{" oops {"} {"a"] {" oops ' * 3
    closers = {speculating.get_tokenizer().convert_tokens_to_ids(c): 6.0 for c in '"}'}
    params = constrained(json_object=True, options={"n": 8, "logit_bias": closers})

    with caplog.at_level(logging.WARNING):
        [result] = speculating.generate(prompt, params, use_tqdm=False)

    whole = [output for output in result.outputs if output.finish_reason == "stop"]
    assert whole and all(isinstance(json.loads(output.text), dict) for output in whole)
    assert any(output.num_accepted < output.num_drafted for output in result.outputs)
    assert not caplog.records
    assert tokens(result.outputs) == tokens(plain.generate(prompt, params, False)[0].outputs)


def test_preemption_leaves_constrained_output_unchanged(tiny_llama, tiny_draft, plain):
    params = [constrained(i, regex=r"(item [a-z]{3} is [0-9]{2}; ){12}") for i in range(6)]
    options = {"speculative_model": tiny_draft, "speculative_policy": "fixed"}
    with LLM(tiny_llama, max_total_tokens=256, **options) as llm:
        outputs = generate(llm, params)
        assert totals(llm).num_preemptions > 0
    assert all(output.num_accepted for output in outputs)
    assert tokens(outputs) == tokens(generate(plain, params))


@pytest.mark.parametrize("options", [{"ignore_eos": True}, {"min_tokens": 50}, {"logprobs": 2}])
def test_a_reply_stops_where_its_grammar_ends(speculating, options):
    [output] = generate(speculating, [constrained(choice=["yes", "no"], options=options)])
    assert (output.text in ("yes", "no"), output.finish_reason) == (True, "stop")


def test_a_bad_constraint_fails_alone(speculating):
    with pytest.raises(InvalidRequest, match="wibble"):
        generate(speculating, [constrained(json={"type": "wibble"})])

    params = [constrained(grammar="start: <no_such_token>"), constrained(choice=["yes"])]
    bad, good = speculating.generate(PROMPTS[:2], params, use_tqdm=False)
    assert "no_such_token" in bad.error
    assert good.outputs[0].text == "yes"
