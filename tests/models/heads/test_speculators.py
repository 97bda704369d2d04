"""We load the heads that the `speculators` package saves, and compute what it computes.

It needs other versions than ours, so SUREFOOT_SPECULATORS_PYTHON names a Python that has it.
"""

import json
import os
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from safetensors.torch import load_file

from surefoot.core.batch import Branch, Span
from surefoot.core.config import EngineConfig, scratch_slots
from surefoot.core.draws import Draw, Sampling
from surefoot.workers.local import LocalWorker
from tests import tiny
from tests.models.heads.support import SETTINGS, ranked_logits

PYTHON = os.environ.get("SUREFOOT_SPECULATORS_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="SUREFOOT_SPECULATORS_PYTHON is not set")

TOKENS = list(range(100, 140))
LLAMA, QWEN3 = {"model_type": "llama"}, {"model_type": "qwen3"}
VARIANTS = [
    {"layer": LLAMA},
    {"layer": LLAMA | {"attention_bias": True}, "norm_before_residual": True, "fc_norm": True},
    {"layer": QWEN3, "norm_before_fc": True, "norm_output": True, "target_layer_ids": [1, 3]},
    {"layer": LLAMA | {"num_hidden_layers": 2, "rope_theta": 50.0}},
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    target, out = tiny.shared("llama", num_hidden_layers=8), tmp_path_factory.mktemp("speculators")
    script = Path(__file__).with_name("speculators_peer.py")
    job = json.dumps({"tokens": TOKENS, "variants": VARIANTS})
    subprocess.run(
        [PYTHON, script, target, out, job],
        check=True,
        env=os.environ | {"TORCHDYNAMO_DISABLE": "1"},
    )
    return target, out


@pytest.mark.parametrize("index", range(len(VARIANTS)))
def test_its_heads_give_its_logits(index, saved, caplog):
    target, out = saved
    theirs = load_file(out / f"{index}.safetensors")
    config = EngineConfig(model=str(target), speculative_model=str(out / str(index)), **SETTINGS)
    pages, known = [3, 1], len(TOKENS) - 2
    with closing(LocalWorker(config)) as worker:
        worker.target.forward([Span(pages, 0, TOKENS[: known - 1])])
        slots = scratch_slots(config)
        branches = [Branch(token, slots[: i + 1]) for i, token in enumerate(TOKENS[known:])]
        spans = [Span(pages, 0, TOKENS[:known]), *(Span(pages, known, [], [b]) for b in branches)]
        for step, span in enumerate(spans):
            worker.head.forward([span])
            worker.head.project([span.rows - 1])
            with ranked_logits() as rows:
                worker.head.rank([Draw(0, 0, Sampling(), tiny.VOCAB_SIZE)], 1)
            ours = rows[0][theirs["ids"]]
            assert (ours - theirs["logits"][step, known - 2]).abs().max() < 1e-4
    assert not caplog.records
