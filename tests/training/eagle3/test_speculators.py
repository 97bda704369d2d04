"""The `speculators` package loads our heads. SUREFOOT_SPECULATORS_PYTHON names its Python."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from surefoot.checkpoints import open_checkpoint
from surefoot.training.data.samples import Sample
from surefoot.training.eagle3 import network
from surefoot.training.eagle3.export import export_head
from surefoot.training.eagle3.trainer import Trainer
from surefoot.training.target import read_target
from tests import tiny

PYTHON = os.environ.get("SUREFOOT_SPECULATORS_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="SUREFOOT_SPECULATORS_PYTHON is not set")


@pytest.mark.parametrize("vocabulary", [150, tiny.VOCAB_SIZE])
def test_it_computes_the_logits_that_were_trained(vocabulary, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "MAX_VOCABULARY", vocabulary)
    torch.manual_seed(0)
    target = read_target(open_checkpoint(str(tiny.shared("llama", num_hidden_layers=8))))
    samples = [
        Sample(torch.randint(tiny.VOCAB_SIZE, (40,)), 4, torch.randn(40, 4, 64).bfloat16())
        for _ in range(20)
    ]
    trainer = Trainer(target, torch.device("cpu"))
    trainer.initialize(samples)
    for rows in trainer.batches(samples * 2, 200):
        trainer.step(rows, 0)
    head = trainer.network
    export_head(head, target, tmp_path)

    sample, out = tmp_path / "sample", tmp_path / "logits"
    save_file({"tokens": samples[0].tokens, "states": samples[0].states}, sample)
    script = Path(__file__).with_name("speculators_peer.py")
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1"}
    subprocess.run([PYTHON, script, tmp_path, sample, out], check=True, env=environment)

    unrolling = network.Unrolling(head, next(trainer.batches(samples[:1])), torch.arange(36))
    for theirs in load_file(out)["logits"]:
        ours = unrolling.advance() @ head.readout[head.vocabulary].T
        assert (ours - theirs[:36]).norm() < 0.03 * ours.norm()  # The file holds bfloat16.
