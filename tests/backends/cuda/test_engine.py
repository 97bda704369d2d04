"""The engine on this backend: its errors, its waits, and its bits."""

import sys
from collections import Counter
from random import Random
from unittest.mock import patch

import pytest
import torch

from surefoot import LLM, SamplingParams, StructuredOutputsParams
from surefoot.backends.cuda import start
from surefoot.backends.cuda.backend import CudaBackend
from surefoot.backends.cuda.device import Interpreter
from surefoot.backends.ops import Convolution
from surefoot.core.batch import Span
from surefoot.core.config import EngineConfig
from surefoot.core.draws import Draw, Sampling
from surefoot.core.errors import DeviceFault, RankLost
from surefoot.workers.head_states import StateStore
from surefoot.workers.local import LocalWorker
from tests import combination, tiny, tiny_heads
from tests.backends.cuda.devices import MetaDevice, NoBlockingCopies, StrictDevice
from tests.backends.cuda.support import ON_GPU, PRECISIONS, needs_interpreter
from tests.engine import fake
from tests.frontend.helpers import totals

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
        (RuntimeError("NCCL communicator was aborted on rank 1."), RankLost),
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
    if seen in (DeviceFault, RankLost):
        with pytest.raises(seen):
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


@needs_interpreter
@pytest.mark.slow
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


@needs_interpreter
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "drafter", "ranks"),
    [
        *(("llama", kind, 1) for kind in tiny_heads.KINDS + tiny_heads.BLOCK_KINDS),
        ("llama", "draft", 2),
        ("deepseek_v3 in fp8 KV", "mtp", 1),
        ("gemma4_e", "assistant", 1),
    ],
)
def test_heads_and_ranks_run_on_this_backend(model, drafter, ranks):
    case = {"model": model, "drafter": drafter, "lookup": "none", "tree": "chain"}
    settings = combination.engine_settings(case, tensor_parallel_size=ranks)
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)

    def served(device):
        with LLM(**settings | {"device": device, "speculative_quantization": "none"}) as llm:
            (output,) = llm.generate("The sky is", params, use_tqdm=False)[0].outputs
            return output.token_ids, output.num_accepted, totals(llm).spec_decode_num_draft_tokens

    tokens, accepted, drafted = served("cuda")
    assert (tokens, accepted, drafted) == served("cpu")
    assert drafted > 0


SMALLEST = {
    "llama": {"num_hidden_layers": 1},
    "qwen3_5": {
        "num_hidden_layers": 2,
        "layer_types": None,
        "full_attention_interval": 2,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5", marks=pytest.mark.thorough)])
def test_trees_preemption_and_padding_give_the_bits_of_a_plain_engine(family):
    target = tiny.shared(family, num_key_value_heads=1, **SMALLEST[family])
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
        stats = totals(llm)
    assert stats.num_preemptions > 0
    assert stats.spec_decode_num_draft_tokens > stats.spec_decode_num_accepted_tokens > 0
    # The prompts have 62 rows, and each tree has 5. So these graphs ran with padding.
    assert ON_GPU or (64 in device.replayed and {8, 16} & set(device.replayed))


@needs_interpreter
@pytest.mark.parametrize(
    ("family", "head"),
    [("llama", None), ("llama", "eagle3"), ("llama", "dflash2"), ("qwen3_5", None)],
)
def test_only_collecting_a_step_waits_for_the_device(family, head, monkeypatch):
    monkeypatch.setattr(start, "Interpreter", lambda: device)
    device, settings = MetaDevice(), {"speculation": False}
    target = tiny.shared(family)
    if head:
        drafter = str(tiny_heads.shared(head, target))
        settings = {"speculative_model": drafter, "speculative_quantization": "none"}
        settings["speculative_policy"] = "fixed"
    common = {"max_tokens": 5, "ignore_eos": True}
    params = [
        SamplingParams(temperature=0, **common),
        SamplingParams(top_p=0.9, presence_penalty=1, logit_bias={3: 1}, logprobs=1, **common),
    ]
    with LLM(target, device="cuda", enforce_eager=True, **settings) as llm:
        device.events.clear()
        with NoBlockingCopies():
            outputs = llm.generate(["One", "Two"], params, use_tqdm=False)

    assert [len(output.outputs[0].token_ids) for output in outputs] == [5, 5]
    if not head:  # Each pass but the first is queued before the host waits for the one before.
        events = [event for event in device.events if event in ("embedding", "wait")]
        assert events == ["embedding", *["embedding", "wait"] * 4, "wait"]


def test_a_decode_step_calls_no_python_function_per_stream():
    backend = CudaBackend("float16", MetaDevice())
    backend.recurrent_cache(Convolution(torch.zeros(4, 16)), 1, 0)  # So that passes list scans.
    table, sampling = backend.matrix(torch.zeros(8, 16)), Sampling(temperature=1, top_p=0.9)
    run = backend.compile(lambda rows: backend.embed(table, rows), 512, eager=True)

    def calls(streams):
        batch, events = [Span(range(17), 512, [1], saves=[(1, 0)])] * streams, Counter()
        draws = [Draw(row, 513, sampling, 8) for row in range(streams)]
        sys.setprofile(lambda frame, event, argument: events.update([event]))
        try:
            backend.draw(backend.logits(run(batch), range(streams), table), draws).result()
        finally:
            sys.setprofile(None)
        return events["call"]

    calls(256)
    assert 0 < calls(512) < calls(256) + 20
