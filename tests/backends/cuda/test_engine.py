"""What the engine makes of a GPU's errors, and how often it waits for the GPU."""

from random import Random

import pytest
import torch

from surefoot import LLM, SamplingParams, StructuredOutputsParams
from surefoot.backends.cuda import start
from surefoot.backends.cuda.device import Interpreter
from surefoot.core.batch import Span
from surefoot.core.config import EngineConfig
from surefoot.core.errors import DeviceFault
from surefoot.workers.head_states import StateStore
from surefoot.workers.local import LocalWorker
from tests import combination, tiny, tiny_heads
from tests.backends.cuda.devices import StrictDevice
from tests.engine import fake

TREES = {"speculative_model": "draft", "speculative_policy": "fixed"}


def requests(count, length=70):
    random = Random(count)
    return [fake.submit(i, random.choices(range(1, 20), k=length), 30) for i in range(count)]


def gpu_is_full(*arguments):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(
    ("raised", "seen"),
    [
        (RuntimeError("CUDA error: an illegal memory access was encountered\nHints."), DeviceFault),
        (RuntimeError("Triton Error [CUDA]: unspecified launch failure"), DeviceFault),
        (RuntimeError("NCCL communicator was aborted on rank 1."), DeviceFault),
        (torch.OutOfMemoryError("CUDA out of memory."), MemoryError),
        (RuntimeError("shapes do not match"), RuntimeError),
    ],
)
def test_only_a_fault_of_the_device_gets_past_the_guard_around_drafts(raised, seen):
    def forward(batch):
        with Interpreter().guard():
            raise raised

    with pytest.raises(seen):
        forward([])
    engine, worker = fake.fake_engine(**TREES)
    worker.draft.forward, submits = forward, requests(1)
    if seen is DeviceFault:
        with pytest.raises(DeviceFault):
            fake.run(engine, submits)
    else:
        assert fake.run(engine, submits) == list(map(fake.expected, submits))


@pytest.mark.parametrize(
    "fail", [gpu_is_full, lambda *arguments: torch.empty(2**60, dtype=torch.uint8)]
)
def test_memory_that_runs_out_beside_the_backend_is_a_memory_error_too(
    fail, tiny_llama, monkeypatch
):
    """The states that a head reads are moved by torch itself."""
    head = str(tiny_heads.shared("eagle", tiny_llama))
    config = EngineConfig(model=str(tiny_llama), speculative_model=head, device="reference")
    worker, batch = LocalWorker(config), [Span([0], 0, [5])]
    for method in ("index", "compile"):
        monkeypatch.setattr(StateStore, method, fail)
    for call in (
        lambda: LocalWorker(config),
        lambda: worker.target.forward(batch),
        lambda: worker.target.copy_slots([0], [1]),
        lambda: worker.head.forward(batch),
        lambda: worker.head.project([0]),
    ):
        with pytest.raises(MemoryError):
            call()


def test_a_pass_is_verified_with_one_transfer(monkeypatch):
    """The grammar forces drafts, so walks go several rows deep."""
    device, target = (
        StrictDevice(),
        tiny.shared("llama", num_hidden_layers=1, num_key_value_heads=1),
    )
    monkeypatch.setattr(start, "Interpreter", lambda: device)
    forced = SamplingParams(
        structured_outputs=StructuredOutputsParams(regex="The sky is blue"), logprobs=1
    )
    with LLM(target, device="cuda", speculative_policy="fixed", lookup=False) as llm:
        before = device.progress
        outputs = llm.generate(["One", "Two"], forced, use_tqdm=False)
    assert all(output.outputs[0].num_accepted > 1 for output in outputs)
    assert device.waits == len(device.replayed)
    assert device.progress > before


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("drafter", "ranks"), [*((kind, 1) for kind in tiny_heads.KINDS), ("draft", 2)]
)
def test_heads_and_ranks_run_on_this_backend(drafter, ranks):
    case = {"model": "llama", "drafter": drafter, "lookup": "none", "tree": "chain"}
    settings = combination.engine_settings(case, tensor_parallel_size=ranks)
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)

    def served(device):
        with LLM(**settings | {"device": device, "speculative_quantization": "none"}) as llm:
            (output,) = llm.generate("The sky is", params, use_tqdm=False)[0].outputs
            return output.token_ids, output.num_accepted, llm._stats().draft_tokens

    tokens, accepted, drafted = served("cuda")
    assert (tokens, accepted, drafted) == served("cpu")
    assert drafted > 0
