"""What users have stored must open in every later release.

`format_1/` holds a run of `surefoot train-draft` 0.1.0, stopped after its first checkpoint, with
its target and its prompts. Never make it anew: a change that fails here needs a new format number,
and a reader for the old one.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from surefoot.checkpoints import open_checkpoint
from surefoot.cli.main import main
from surefoot.core.errors import CheckpointError
from surefoot.training.eagle3 import network
from surefoot.training.eagle3.network import Network
from surefoot.training.eagle3.trainer import Trainer
from surefoot.training.run_folder import RunFolder
from surefoot.training.target import Target, choose_taps
from tests import tiny, tiny_heads
from tests.models.heads.support import serve, start, worst_error
from tests.models.heads.test_logits import REQUESTS
from tests.models.helpers import copy, edit_json, edit_tensors

STORED = Path(__file__).with_name("format_1")


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the command that made the stored run. Its time is up after one step."""
    monkeypatch.setattr(network, "MAX_VOCABULARY", 300)  # Of 400, so that the head has a d2t.
    target = shutil.copytree(STORED / "target", tmp_path / "target")
    tiny.tokenizer().save_pretrained(target)
    flags = ["--prompts", STORED / "prompts.jsonl", "--minutes", 1e-4, "--threads", 1]
    flags += ["--max-num-seqs", 3]
    return lambda out: main(["train-draft", *map(str, [target, "--out", out, *flags])])


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "run")


def read(path):
    return json.loads(path.read_text())


def test_a_stored_head_gives_the_logits_of_the_published_formulas(run):
    target = STORED / "target"
    logits = serve(target, STORED / "run", REQUESTS, dtype="float32").logits
    edit_tensors(run, lambda ts: {n: t.float() if "weight" in n else t for n, t in ts.items()})
    assert worst_error(logits, tiny_heads.oracle("eagle3", run, target)) < 1e-3


def test_a_stored_run_resumes_with_the_head_that_it_had(train, run, monkeypatch):
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, rows, done: step(self, rows, 1.0))  # Rate 0.
    assert train(run) == 0

    before, after = read(STORED / "run/training.json"), read(run / "training.json")
    assert after["finished"] and after["answers"] == before["answers"]
    *earlier, last = after["curve"]
    assert earlier == before["curve"]
    assert (last["steps"], last["first_token"]) == (2, earlier[-1]["first_token"])
    torch.testing.assert_close(*(load_file(f / "model.safetensors") for f in (run, STORED / "run")))


def test_a_new_run_is_stored_in_the_same_way(train, tmp_path, monkeypatch):
    def outline(value):
        if isinstance(value, dict):
            return {key: outline(each) for key, each in value.items()}
        if isinstance(value, list):
            return outline(value[0])
        return (value.dtype, value.ndim) if torch.is_tensor(value) else type(value)

    def contents(folder):
        config = read(folder / "config.json")
        del config["speculators_config"]["verifier"]["name_or_path"]
        files = {
            "record": read(folder / "training.json"),
            "head": load_file(folder / "model.safetensors"),
            "checkpoint": torch.load(folder / "unfinished/checkpoint.pt"),
            "sample": load_file(min(folder.glob("unfinished/samples/*"))),
            "held out": load_file(folder / "unfinished/held-out/00000000.safetensors"),
        }
        return config, files["record"]["format"], outline(files)

    monkeypatch.setattr(RunFolder, "finish", lambda self: None)
    assert train(tmp_path / "new") == 0
    assert contents(tmp_path / "new") == contents(STORED / "run")


@pytest.mark.parametrize(
    ("hidden", "layers", "heads", "head_dim", "taps"),
    [(256, 2, 8, 32, (0, 1, 2)), (960, 32, 6, 128, (0, 22, 31)), (4096, 36, 32, 128, (0, 25, 35))],
)
def test_a_larger_target_implies_the_same_head(hidden, layers, heads, head_dim, taps, tmp_path):
    """An unfinished run does not store these."""
    with torch.device("meta"):
        table = torch.empty(49152, hidden)
        head = Network(Target("", [], 0, taps, table, table))
    assert (head.heads, head.head_dim, len(head.vocabulary)) == (heads, head_dim, 32000)
    target = copy(STORED / "target", tmp_path, num_hidden_layers=layers)
    assert choose_taps(open_checkpoint(target)) == taps


@pytest.mark.parametrize("found", [2, "next", None])
def test_an_unknown_format_is_refused_and_left_alone(found, train, run, capsys):
    edit_json(run / "config.json", surefoot_head_format=found, speculators_model_type="new")
    with pytest.raises(CheckpointError, match=f"format is {found!r}, .* only 1. Upgrade Surefoot"):
        start(STORED / "target", run)

    record = json.dumps({"format": found, "model": ["another", "layout"]})
    (run / "training.json").write_text(record)
    assert train(run) == 2
    assert f"in format {found!r}, but this release reads only 1" in capsys.readouterr().err
    assert (run / "training.json").read_text() == record
