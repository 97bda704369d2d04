"""The commands that users run, under the interpreter."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from surefoot import LLM, SamplingParams
from tests import tiny
from tests.servers import launch

ROOT = Path(__file__).parents[3]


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


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """Runs a script with torch, Triton, transformers and what they require, and nothing else."""
    site, wanted, seen = tmp_path_factory.mktemp("site"), ["torch", "triton", "transformers"], set()
    while wanted:
        package = metadata.distribution(wanted.pop())
        if package.name not in seen:
            seen.add(package.name)
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(package.locate_file(top))
            needs = map(Requirement, package.requires or [])
            wanted += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    assert not {"msgspec", "psutil", "llguidance", "pytest", "surefoot"} & seen

    def run(script, *arguments):
        command = [sys.executable, "-S", ROOT / script, *map(str, arguments)]
        env = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_gpu_tests_need_no_other_package(bare_python):
    assert "1 passed, 0 skipped, 0 failed" in bare_python(
        "tests/backends/cuda/run.py", "trees_preemption"
    )


def test_the_benchmark_needs_no_other_package(bare_python):
    sizes = {"layers": 1, "hidden": 16, "inner": 32, "heads": 1, "vocabulary": 64}
    sizes |= {"prompt": 32, "context": 20, "repeats": 1, "dtype": "float16"}
    report = bare_python("scripts/bench_gpu.py", *(f"--{k}={v}" for k, v in sizes.items()))
    assert [line.split(":")[0] for line in report.splitlines()[-3:]] == [
        "one stream",
        "a tree of 32",
        "prefill",
    ]
