"""Whole models against the reference."""

import torch

from surefoot.backends.reference import ReferenceBackend
from surefoot.checkpoints import open_checkpoint
from surefoot.core.batch import Span
from surefoot.models import load_model
from surefoot.models.caches import Caches
from tests import tiny
from tests.backends.cuda.support import ON_GPU, opened, with_precisions
from tests.checkpoints import gguf_writer

MODELS = [*tiny.FAMILIES, *tiny.FORMATS]
if not ON_GPU:
    MODELS = ["gpt2", "gemma4", "gemma4_e", "gpt_oss", "nemotron_h", "qwen3_5_moe", "deepseek_v3"]
MODELS += ["GGUF"]


@with_precisions("model", MODELS, ["llama", "qwen3_5_moe"])
def test_logits_match_the_reference(model, precision):
    if model == "GGUF":
        folder, _ = gguf_writer.shared()
    else:
        folder = tiny.shared_quantized(model) if model in tiny.FORMATS else tiny.shared(model)
    tokens = tiny.tokenizer().encode(tiny.CORPUS)[: 100 if ON_GPU else 7]

    def logits(backend):
        loaded = load_model(open_checkpoint(str(folder)), backend, max_model_len=128)
        caches = Caches(backend, loaded.keeps, 4).layers
        states = loaded.compile(caches, 128, eager=False)([Span([2, 0, 3, 1], 0, tokens)])
        return loaded.logits(states, range(len(tokens))).cpu()

    ours, expected = logits(opened(precision)), logits(ReferenceBackend(precision))
    errors = (ours - expected).norm(dim=1) / expected.norm(dim=1)
    # The median, since rounding may send a row to another expert.
    assert errors.median() < {"float32": 2e-4, "float16": 1e-2, "bfloat16": 6e-2}[precision]
    assert torch.isfinite(ours).all()
