"""Small twins of deployments that have crashed other engines.

Each keeps the deployment's arguments and load, with a tiny model of the same architecture and
format. Every request must end normally, with the tokens that one rank gives without speculation or
caching.
"""

import contextlib
import shlex

import pytest

from surefoot import LLM, SamplingParams
from tests import tiny
from tests.servers import launch

# Whether a tiny draft pays depends on timing, so the controller may rest it, and lookup has its
# counters in common with it. So a twin runs again with these flags added, under which every
# accepted token is the draft's.
FORCED = "--speculative-policy fixed --no-lookup"
POLICIES = [pytest.param("", id="unchanged"), pytest.param(FORCED, id="forced")]


@contextlib.contextmanager
def serve(arguments, env=None):
    with launch(None, *shlex.split(arguments), env=env) as server:
        yield server
        assert server.metric("surefoot:engine_restarts_total") == 0
        assert server.metric("vllm:request_success_total", finished_reason="error") == 0
        assert "Traceback" not in server.log()


def plainly(model, requests, **settings):
    """For each prompt and its parameters, the tokens of each sample."""
    prompts, params = zip(*requests, strict=True)
    with LLM(model, speculation=False, enable_prefix_caching=False, **settings) as llm:
        outputs = llm.generate(prompts, [SamplingParams(**p) for p in params], use_tqdm=False)
    return [[sample.token_ids for sample in output.outputs] for output in outputs]


def complete(server, prompt, params):
    """The same through the `openai` client."""
    extra = {"return_token_ids": True} | params
    reply = server.openai().completions.create(model=server.model, prompt=prompt, extra_body=extra)
    assert {choice.finish_reason for choice in reply.choices} <= {"stop", "length"}
    return [choice.token_ids for choice in reply.choices]


def corpus(length, start=0):
    tokens = tiny.tokenizer().encode(tiny.CORPUS)
    return [tokens[(start + i) % len(tokens)] for i in range(length)]


def assert_speculated(server, policy):
    if policy == FORCED:
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
