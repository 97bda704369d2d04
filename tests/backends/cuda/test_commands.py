"""The commands that users run, under the interpreter."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from surefoot import LLM, SamplingParams
from tests import tiny
from tests.backends.cuda.support import needs_interpreter
from tests.servers import launch

ROOT = Path(__file__).parents[3]

pytestmark = [needs_interpreter, pytest.mark.slow]


def test_a_stream_goes_on_after_a_cuda_error(tmp_path):
    folder, flag = tiny.shared("llama", num_hidden_layers=1, num_key_value_heads=1), tmp_path / "f"
    asked = {"max_tokens": 6, "temperature": 0.8, "seed": 3}
    with LLM(folder, device="reference") as llm:
        expected = llm.generate("The sky", SamplingParams(**asked), use_tqdm=False)[0].outputs[0]

    env = {"PYTHONPATH": str(Path(__file__).with_name("faults")), "FAULT_FLAG": str(flag)}
    flags = "--device", "cuda", "--speculative-policy", "fixed", "--speculative-num-draft-tokens", 3
    with launch(folder, *flags, env=env) as server:
        create = server.openai().completions.create
        stream = create(model=server.model, prompt="The sky", stream=True, **asked)
        text = next(stream).choices[0].text
        flag.touch()
        assert text + "".join(chunk.choices[0].text for chunk in stream) == expected.text
        assert server.metric("surefoot:engine_restarts_total") == 1
        assert "has not yet run on a GPU" in server.log()


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_the_command_for_a_gpu_runs_every_part_from_a_checkout_without_the_cpus_kernels(tmp_path):
    for name in ("src", "scripts", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    command = [sys.executable, tmp_path / "scripts/gpu/run.py", "--tiny", "--seconds=3000"]

    done = subprocess.run([*command, "--tests=-k capture_nothing"], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert " 1 passed" in done.stdout and "by kernel" in done.stdout
    summary = done.stdout.partition("] summary")[2]
    assert summary.count("(goal: ") == 12 and "nan" not in summary, summary


def test_the_command_for_a_gpu_names_the_packages_that_are_missing(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    project = (ROOT / "pyproject.toml").read_text().replace('"msgspec', '"absent-one", "msgspec')
    (tmp_path / "pyproject.toml").write_text(project)
    command = [sys.executable, tmp_path / "scripts/gpu/run.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.endswith("lacks these packages: absent-one\n")


def test_the_command_for_a_gpu_ends_in_time_and_says_what_it_left_out():
    command = [sys.executable, ROOT / "scripts/gpu/run.py", "--tiny", "--seconds=0", "--no-tests"]
    done = subprocess.run([*command, "--parts", "stream"], capture_output=True, text=True)
    assert done.returncode == 1 and "stream: had no time left" in done.stdout
