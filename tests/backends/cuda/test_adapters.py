import pytest
import torch

from surefoot import LLM, LoRARequest, SamplingParams
from surefoot.backends.cuda import adapters
from surefoot.backends.cuda.backend import CudaBackend
from surefoot.backends.cuda.self_check import TOLERANCE
from surefoot.backends.weights import LowRank
from surefoot.core.batch import Span
from tests import tiny, tiny_adapters
from tests.backends import adapted
from tests.backends.cuda.devices import StrictDevice
from tests.backends.cuda.support import needs_interpreter, opened, randn, with_precisions


@with_precisions("op", adapted.OPS, quick="mlp")
def test_rows_get_their_own_adapter_s_terms_with_the_bits_that_they_have_alone(op, precision):
    adapted.check(opened(precision), op, TOLERANCE[precision])


@pytest.mark.slow
@needs_interpreter
def test_both_sets_of_graphs_pass_the_self_check_and_only_one_has_the_adapters_kernels(monkeypatch):
    device = StrictDevice()

    def spoiled(*shape, dtype=torch.float32):
        tensor = torch.empty(shape, dtype=dtype)
        return tensor if device.capturing else tensor.copy_(100 * torch.rand(shape))

    monkeypatch.setattr(device, "empty", spoiled)
    backend = CudaBackend("float32", device, self_check=True)
    table, heads = backend.matrix(randn(32, 32)), [backend.matrix(randn(8, 16))] * 2
    backend.allow_adapters([table, *heads], 2)

    def forward(rows):
        return backend.linear_per_head(backend.linear(backend.embed(table, rows), table), heads)

    def result_and_launches(adapter):
        backend.select_adapters([(adapter, 1)])
        before = backend.progress()
        return run([Span([0], 0, [3])]).clone(), backend.progress() - before

    run = backend.compile(forward, 2, eager=False)
    adapter = backend.adapter([(heads[0], LowRank(randn(2, 16), randn(8, 2)))])
    (plain, few), (changed, more) = result_and_launches(None), result_and_launches(adapter)
    assert more == few + 4 and changed.isfinite().all() and not torch.equal(plain, changed)
    assert device.replayed[-2:] == [1, 1]


@pytest.mark.thorough
def test_graphs_serve_adapters_that_are_loaded_after_their_capture(tmp_path, monkeypatch):
    monkeypatch.setattr(adapters, "GRAPH_RANK", 16)
    folder = tiny.shared("llama", num_hidden_layers=1)
    narrow, wide = (
        LoRARequest(f"{rank}", rank, tiny_adapters.build(tmp_path / f"{rank}", folder, rank=rank))
        for rank in (4, 7)  # Three times the second is too much for a graph.
    )
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
    settings = {"enable_lora": True, "speculation": False, "enable_prefix_caching": False}
    settings |= {"max_num_batched_tokens": 8, "max_num_seqs": 4, "max_total_tokens": 128}

    def logprobs(llm, *requests):
        outputs = llm.generate([[5, 6]] * len(requests), params, False, lora_request=requests)
        return [output.outputs[0].cumulative_logprob for output in outputs]

    with LLM(folder, device="cuda", **settings) as llm:
        together = logprobs(llm, None, narrow, wide)
        assert logprobs(llm, None) + logprobs(llm, narrow) == together[:2]
    with LLM(folder, device="cpu", **settings) as llm:
        assert together == pytest.approx(logprobs(llm, None, narrow, wide), abs=1e-3)
    assert len(set(together)) == 3
