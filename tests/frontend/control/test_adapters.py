"""`LoRARequest`: when an adapter is read, how long it is kept, and what it shares in the cache."""

import shutil

import pytest

from surefoot import LLM, CheckpointError, ConfigError, InvalidRequest, LoRARequest, SamplingParams
from surefoot.core.config import EngineConfig
from surefoot.core.orders import LoadAdapter, UnloadAdapter
from surefoot.frontend.control.adapters import Adapters
from surefoot.options.args import engine_config
from tests import tiny_adapters

PROMPT = list(range(3, 73))
GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0)


def answer(llm, request):
    (output,) = llm.generate([PROMPT], GREEDY, False, lora_request=request)
    return output.outputs[0].logprobs, output.num_cached_tokens


def test_the_cache_goes_by_an_adapter_s_content_and_not_by_its_name(tiny_llama, tmp_path):
    folder = tiny_adapters.build(tmp_path / "a", tiny_llama)
    request, twin = LoRARequest("a", 1, folder), shutil.copytree(folder, tmp_path / "twin")
    with LLM(tiny_llama, enable_lora=True, threads=1, speculation=False) as llm:
        (base, _), (first, cached) = answer(llm, None), answer(llm, request)
        assert cached == 0 and first != base
        assert answer(llm, LoRARequest("twin", 2, twin)) == (first, len(PROMPT) - 1)

        tiny_adapters.build(folder, tiny_llama, seed=1)
        assert answer(llm, request)[0] == first, "the files are read once"
        second, cached = answer(llm, LoRARequest("a", 1, folder, load_inplace=True))
        assert cached == 0 and second not in (base, first)
        assert answer(llm, None) == (base, len(PROMPT) - 1)
        with pytest.raises(InvalidRequest, match="must be a LoRARequest, not str"):
            answer(llm, "a")


def test_an_adapter_is_unloaded_once_neither_a_name_nor_a_request_refers_to_it(tiny_llama):
    orders, (first, second) = [], tiny_adapters.shared(tiny_llama)

    def control(order, keep, forget):
        orders.append(type(order))

    adapters = Adapters(EngineConfig(model="", enable_lora=True, max_cpu_loras=1))
    in_use = adapters.fetch(control, first)
    adapters.fetch(control, second)
    assert (orders, list(adapters.requested)) == ([LoadAdapter] * 2, [second])
    del in_use
    adapters.load(control, "name", second.lora_path)
    assert orders.count(UnloadAdapter) == 1
    assert adapters.remove(control, second.lora_int_id) and orders.count(UnloadAdapter) == 1
    adapters.unload(control, "name")
    assert orders.count(UnloadAdapter) == 2


def test_adapters_are_opt_in_and_a_bad_one_stops_the_start(tiny_llama, tiny_gpt2):
    request, _ = tiny_adapters.shared(tiny_llama)
    with LLM(tiny_llama, speculation=False) as llm, pytest.raises(InvalidRequest, match="enable"):
        answer(llm, request)
    with pytest.raises(CheckpointError, match=r"`a` cannot be loaded.*down_proj.lora_A"):
        LLM(tiny_gpt2, lora_modules=[f"a={request.lora_path}"], speculation=False)


@pytest.mark.parametrize(
    "given",
    [
        ["a=x=1", "y"],
        ['{"name": "a", "path": "x=1", "base_model_name": "m"}', "y=y"],
        [{"lora_name": "a", "lora_path": "x=1", "pinned": True}, "y"],
        {"a": "x=1", "y": "y"},
    ],
)
def test_adapters_are_named_in_the_forms_of_vllm_and_sglang(given):
    config = engine_config({"model": "m", "lora_paths": given})
    assert config.enable_lora and config.lora_modules == {"a": "x=1", "y": "y"}


@pytest.mark.parametrize("given", [["a="], ["a=x", "a=y"], ['{"name": "a"}'], ["{a"], [3]])
def test_a_bad_list_of_adapters_is_refused(given):
    with pytest.raises(ConfigError, match="lora_modules"):
        engine_config({"model": "m", "lora_modules": given})
