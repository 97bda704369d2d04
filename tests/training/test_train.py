"""`surefoot train-draft`, on tiny models."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from random import Random

import msgspec
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from surefoot import LLM, SamplingParams
from surefoot.checkpoints import open_checkpoint
from surefoot.cli.main import main
from surefoot.core.config import EngineConfig
from surefoot.core.errors import SurefootError
from surefoot.engine.engine import Engine
from surefoot.frontend.text.model_text import load_texts
from surefoot.system.prompt_files import Prompt, user
from surefoot.training import clock, train
from surefoot.training.atomic_write import atomic_write
from surefoot.training.data.generation import SampleGenerator
from surefoot.training.data.samples import SampleStore
from surefoot.training.eagle3.network import Network
from surefoot.training.eagle3.trainer import Trainer
from surefoot.training.run_folder import RunFolder, RunRecord
from surefoot.training.target import read_target
from tests import tiny, tiny_heads
from tests.frontend.helpers import totals
from tests.models.generic import twins

HEAD_FILES = ["config.json", "model.safetensors", "training.json"]
SMALL = ["--threads", "1", "--max-model-len", "96", "--max-num-seqs", "16"]


def sentences(count, seed=0):
    random = Random(seed)
    return [" ".join(random.sample(tiny.CORPUS.split(), 3)) for _ in range(count)]


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_text("\n".join(sentences(80)))
    return path


@pytest.fixture(autouse=True)
def work_clock(monkeypatch):
    """Time passes by the step, so that no test depends on the machine's speed."""
    clocks = []

    class WorkClock:
        def __init__(self):
            self.seconds = 0.0
            clocks.append(self)

        def __call__(self):
            return self.seconds

        def add(self, seconds):
            self.seconds += seconds

        def close(self):
            clocks.remove(self)

    def taking(seconds, step):
        def timed(*arguments):
            for running in clocks:
                running.add(seconds)
            return step(*arguments)

        return timed

    monkeypatch.setattr(train, "Clock", WorkClock)
    monkeypatch.setattr(SampleGenerator, "step", taking(0.005, SampleGenerator.step))
    monkeypatch.setattr(Trainer, "step", taking(0.1, Trainer.step))
    torch.manual_seed(0)


def command(model, out, seconds, *more):
    arguments = [model, "--out", out, "--minutes", seconds / 60, *SMALL, *more]
    return ["train-draft", *map(str, arguments)]


def record(out):
    return json.loads((out / "training.json").read_text())


def hybrid():
    """It has an MTP head, which must not get in the way of training or of serving."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = tiny.build(tiny.scratch_folder(), "qwen3_5", **layers)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    # At full strength, a random delta net is too erratic to be learned in 20 steps.
    tensors["model.layers.0.linear_attn.out_proj.weight"] /= 4
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return tiny_heads.with_mtp(folder, steps=0)


@pytest.mark.parametrize(
    ("build", "least"), [(tiny.shared, 1.4), pytest.param(hybrid, 1.25, marks=pytest.mark.slow)]
)
def test_a_trained_head_is_accepted_by_the_engine(build, least, prompts, tmp_path, capsys):
    model = build()
    arguments = command(model, tmp_path, 4, "--prompts", prompts)
    assert main(arguments) == 0
    assert sorted(os.listdir(tmp_path)) == HEAD_FILES
    shown = capsys.readouterr()
    assert all(word in shown.err for word in ("Generating", "Training", "Held out"))
    assert f"--speculative-model {tmp_path}" in shown.out

    chats = [[user(text)] for text in sentences(8, seed=1)]
    limits = {"speculative_policy": "fixed", "speculative_num_draft_tokens": 16}
    with LLM(model, speculative_model=str(tmp_path), lookup=False, threads=1, **limits) as llm:
        llm.chat(chats, SamplingParams(temperature=0, max_tokens=48), use_tqdm=False)
        stats = totals(llm)
    steps = stats.generation_tokens - stats.spec_decode_num_accepted_tokens
    served = stats.generation_tokens / steps
    assert served > least
    assert record(tmp_path)["curve"][-1]["tokens_per_step"] == pytest.approx(served, rel=0.3)

    weights = (tmp_path / "model.safetensors").read_bytes()
    assert main(arguments) == 0
    assert (tmp_path / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("gpt2", {"n_layer": 1, "n_embd": 16}), ("gemma3", {}), ("nemotron_h", {})],
    ids=str,
)
def test_a_model_of_any_size_can_write_its_own_prompts(family, sizes, tmp_path):
    model = tiny.build(tmp_path / "model", family, **sizes)
    if family == "gpt2":
        (model / "chat_template.jinja").unlink()
    assert main(command(model, tmp_path / "head", 0.01)) == 0
    assert record(tmp_path / "head")["curve"][-1]["steps"] >= 1


def test_replicas_are_refused_and_not_left_idle(tiny_llama, tmp_path, capsys):
    assert main(command(tiny_llama, tmp_path / "head", 0.01, "--dp", 2)) != 0
    assert "no use for replicas" in capsys.readouterr().err


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_tables_and_logits_of_each_family_are_found(family):
    target = read_target(open_checkpoint(str(tiny.shared(family))))
    model = tiny.in_transformers(tiny.shared(family))
    assert torch.equal(target.embedding, model.get_input_embeddings().weight)
    assert torch.equal(target.output, model.get_output_embeddings().weight)
    assert_teaches_the_logits(target, model)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("granite", {"logits_scaling": 8.0}),
        ("cohere2", {}),
        ("nanochat", {"final_logit_softcapping": 3.0}),
    ],
)
def test_a_scale_or_cap_in_transformers_code_is_found(model_type, settings):
    folder = twins.shared(model_type, **settings)
    target = read_target(open_checkpoint(str(folder)))
    assert_teaches_the_logits(target, tiny.in_transformers(folder))


@torch.no_grad()
def assert_teaches_the_logits(target, model):
    result = model(torch.tensor([[5, 80, 3]]), output_hidden_states=True, use_cache=False)
    taught = Network(target).target_logits(result.hidden_states[-1], slice(None))
    assert torch.allclose(taught, result.logits, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("llama", {}),
        ("qwen3_5", {}),
        pytest.param("llama", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3_5", {"pipeline_parallel_size": 2}, marks=pytest.mark.thorough),
    ],
)
def test_answers_hold_the_targets_states_even_under_preemption(family, ranks, monkeypatch):
    from transformers import AutoModelForCausalLM

    folder = tiny.shared(family)
    config = EngineConfig(model=str(folder), speculation=False, threads=1, max_total_tokens=128)
    config = replace(config, **ranks)
    kept, preempted, step = {}, [], Engine.step

    def watched(engine):
        result = step(engine)
        preempted.extend(result.load.preempted)
        return result

    monkeypatch.setattr(Engine, "step", watched)
    with closing(
        SampleGenerator(config, load_texts(config), (0, 1), kept.__setitem__)
    ) as generator:
        for number, text in enumerate([*sentences(3), tiny.CORPUS]):
            generator.ask(number, Prompt([user(text)]), 0.0)
        while len(kept) < 4:
            generator.step()

    assert preempted
    model = AutoModelForCausalLM.from_pretrained(folder)
    for tokens, prompt_length, states in kept.values():
        layers = model(tokens[None], output_hidden_states=True).hidden_states
        expected = torch.cat(layers)[[0, 1, -1]].transpose(0, 1)
        torch.testing.assert_close(states.float(), expected, atol=1e-2, rtol=1e-2)
        assert tiny.tokenizer().decode(tokens[:prompt_length]).endswith("assistant\n")


@pytest.mark.slow
def test_the_disk_holds_no_more_states_than_allowed(tiny_llama, prompts, tmp_path, monkeypatch):
    sizes, add = [], SampleStore.add

    def watched(self, number, sample):
        add(self, number, sample)
        sizes.append(sum(p.stat().st_size for p in tmp_path.glob("unfinished/samples/*")))

    monkeypatch.setattr(SampleStore, "add", watched)
    limit = ["--max-disk-bytes", "1M", "--prompts", prompts]
    assert main(command(tiny_llama, tmp_path, 4, *limit)) == 0
    assert 2**19 < max(sizes) <= 2**20
    bytes_per_token = 4 * 64 * 2
    assert record(tmp_path)["tokens"] * bytes_per_token > 2 * 2**20, "it must take several rounds"


@pytest.mark.slow
def test_a_killed_run_goes_on_with_the_time_that_is_left(tiny_llama, prompts, tmp_path):
    script = (
        "import sys, surefoot.training.train as run; from surefoot.cli.main import main;"
        "run.SECONDS_PER_CHECKPOINT = 0.05; run.GENERATING_SHARE = 0.001; main(sys.argv[1:])"
    )
    first = command(tiny_llama, tmp_path, 600, "--prompts", prompts)
    with subprocess.Popen([sys.executable, "-c", script, *first]) as process:
        while not (tmp_path / "unfinished/checkpoint.pt").exists():
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(0.5)
        process.send_signal(signal.SIGKILL)
    before = record(tmp_path)
    steps = torch.load(tmp_path / "unfinished/checkpoint.pt")["steps"]
    assert not before["finished"]
    LLM(tiny_llama, speculative_model=str(tmp_path), threads=1).close()

    assert main(command(tiny_llama, tmp_path, before["seconds"], "--prompts", prompts)) == 0
    after = record(tmp_path)
    assert after["answers"] == before["answers"]
    assert after["curve"][-1]["steps"] == steps + 1
    assert sorted(os.listdir(tmp_path)) == HEAD_FILES


@pytest.mark.slow
def test_an_interrupted_run_keeps_its_answers(tiny_llama, prompts, tmp_path, monkeypatch):
    asked, ask, step = [], SampleGenerator.ask, SampleGenerator.step

    def interrupt(self):
        if len(list(tmp_path.glob("unfinished/samples/*"))) >= 3:
            raise KeyboardInterrupt
        step(self)

    with monkeypatch.context() as patch:
        patch.setattr(SampleGenerator, "step", interrupt)
        assert main(command(tiny_llama, tmp_path, 600, "--prompts", prompts)) == 130
    kept = {int(path.stem) for path in tmp_path.glob("unfinished/*/*.safetensors")}
    assert record(tmp_path)["seconds"] > 0
    (tmp_path / "unfinished/samples/._00000009.safetensors").touch()  # As macOS leaves in a copy.

    monkeypatch.setattr(
        SampleGenerator, "ask", lambda *given: (asked.append(given[1]), ask(*given))
    )
    seconds = 2 * record(tmp_path)["seconds"] + 1
    assert main(command(tiny_llama, tmp_path, seconds, "--prompts", prompts)) == 0
    assert asked
    assert not kept & set(asked)


def test_without_its_checkpoint_a_run_gets_its_training_time_back(tmp_path):
    earlier = RunRecord("model", "", "", seconds=50.0, training_seconds=20.0)
    (tmp_path / "training.json").write_bytes(msgspec.json.encode(earlier))
    with closing(RunFolder(tmp_path, RunRecord("model", "", ""))) as folder:
        assert (folder.record.seconds, folder.record.training_seconds) == (30, 0)
        (tmp_path / "unfinished/checkpoint.pt").write_bytes(b"PK")
        with pytest.raises(SurefootError, match="copy the present head first"):
            folder.restore(None)


def test_a_folder_of_something_else_is_left_alone(tiny_llama, tiny_gpt2, prompts, tmp_path, capsys):
    def refusal(model, out, *more):
        assert main(command(model, out, 0.01, *more)) == 2
        return capsys.readouterr().err

    assert "holds other files" in refusal(tiny_llama, tiny_llama)
    assert "as a folder" in refusal(tiny_llama, prompts)
    with closing(RunFolder(tmp_path / "held", RunRecord("model", "", ""))):
        assert "Another run" in refusal(tiny_llama, tmp_path / "held")
    assert main(command(tiny_llama, tmp_path / "head", 0.01, "--prompts", prompts)) == 0
    assert "another model" in refusal(tiny_gpt2, tmp_path / "head", "--prompts", prompts)
    assert "other prompts" in refusal(tiny_llama, tmp_path / "head")
    assert "--minutes must be" in refusal(tiny_llama, tmp_path / "new", "--minutes", "nan")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(SurefootError, match="No space left"), atomic_write(path) as file:
        file.write(b"ne")
        raise OSError(28, "No space left on device")
    assert os.listdir(tmp_path) == ["file"]
    assert path.read_bytes() == b"old"


def test_a_suspension_does_not_use_up_the_time(monkeypatch):
    with closing(clock.Clock()) as seconds:
        monkeypatch.setattr(clock.time, "monotonic", lambda now=time.monotonic: now() + 3600)
        assert 0 < seconds() < 10
