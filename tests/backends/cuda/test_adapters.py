import pytest

from surefoot import LLM, LoRARequest, SamplingParams
from surefoot.backends.cuda import adapters
from surefoot.backends.cuda.self_check import TOLERANCE
from tests import tiny, tiny_adapters
from tests.backends import adapted
from tests.backends.cuda.support import opened, with_precisions


@with_precisions("op", adapted.OPS, quick="mlp")
def test_rows_get_their_own_adapter_s_terms_with_the_bits_that_they_have_alone(op, precision):
    adapted.check(opened(precision), op, TOLERANCE[precision])


@pytest.mark.slow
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
