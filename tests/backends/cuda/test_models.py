"""Whole models, and the whole engine."""

from unittest.mock import patch

import pytest
import torch

from surefoot import LLM, SamplingParams
from surefoot.backends.cuda import start
from surefoot.backends.reference import ReferenceBackend
from surefoot.checkpoints import open_checkpoint
from surefoot.core.batch import Span
from surefoot.models import load_model
from tests import tiny
from tests.backends.cuda.devices import StrictDevice
from tests.backends.cuda.support import ON_GPU, PRECISIONS, opened, with_precisions

MODELS = [*tiny.FAMILIES, *tiny.FORMATS] if ON_GPU else ["gpt2", "gemma3", "mixtral"]


@with_precisions("model", MODELS, ["llama", "qwen3_moe"])
@pytest.mark.slow
def test_logits_match_the_reference(model, precision):
    folder = tiny.shared_quantized(model) if model in tiny.FORMATS else tiny.shared(model)
    tokens = tiny.tokenizer().encode(tiny.CORPUS)[: 100 if ON_GPU else 7]

    def logits(backend):
        loaded = load_model(open_checkpoint(str(folder)), backend, max_model_len=128)
        caches = [backend.kv_cache(4, loaded.kv_heads, loaded.head_dim) for _ in loaded.blocks]
        states = loaded.compile(caches, 128, eager=False)([Span([2, 0, 3, 1], 0, tokens)])
        return backend.logits(states, range(len(tokens)), loaded.head).cpu()

    ours, expected = logits(opened(precision)), logits(ReferenceBackend(precision))
    errors = (ours - expected).norm(dim=1) / expected.norm(dim=1)
    # The median, since rounding may send a row to another expert.
    assert errors.median() < {"float32": 2e-4, "float16": 1e-2, "bfloat16": 6e-2}[precision]
    assert torch.isfinite(ours).all()


@pytest.mark.slow
def test_trees_preemption_and_padding_give_the_bits_of_a_plain_engine():
    target = tiny.shared("llama", num_hidden_layers=1, num_key_value_heads=1)
    corpus = tiny.tokenizer().encode(tiny.CORPUS)
    prompts = [{"prompt_token_ids": corpus[at : at + 31]} for at in (0, 40)]
    common = {"max_tokens": 6, "logprobs": 1, "ignore_eos": True}
    params = [
        SamplingParams(temperature=0, prompt_logprobs=0, **common),
        SamplingParams(temperature=0.8, seed=1, top_p=0.9, presence_penalty=0.5, **common),
    ]
    base = {"device": "cuda", "dtype": PRECISIONS[0], "max_model_len": 64}
    plain = {"speculation": False, "enforce_eager": True, "enable_prefix_caching": False}
    busy = {
        "speculative_model": str(tiny.shared_draft(target)),
        "speculative_policy": "fixed",
        "num_speculative_tokens": 2,
        "speculative_eagle_topk": 2,
        "speculative_num_draft_tokens": 5,
        "max_total_tokens": 3 * 32,
        "max_num_batched_tokens": 64,
    }

    def bits(outputs):
        return [(o.prompt_logprobs, o.outputs[0].token_ids, o.outputs[0].logprobs) for o in outputs]

    with LLM(target, **base, **plain, max_num_seqs=1) as llm:
        alone = bits(llm.generate(prompts, params, use_tqdm=False))
    device = StrictDevice()
    with patch.object(start, "Interpreter", lambda: device), LLM(target, **base, **busy) as llm:
        assert bits(llm.generate(prompts, params, use_tqdm=False)) == alone
        stats = llm._stats()
    assert stats.preemptions > 0 and stats.draft_tokens > stats.accepted_tokens > 0
    # The prompts have 62 rows, and each tree has 5. So these graphs ran with padding.
    assert ON_GPU or (64 in device.replayed and {8, 16} & set(device.replayed))
