"""LoRA adapters against PEFT, and the refusal of those that do not fit."""

from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from surefoot import LLM, InvalidRequest, LoRARequest, SamplingParams
from surefoot.backends import open_backend
from surefoot.checkpoints import open_checkpoint
from surefoot.checkpoints.peft_files import read_adapter
from surefoot.checkpoints.weights import StoredWeights
from surefoot.core.config import EngineConfig
from surefoot.models.sites import Sites
from surefoot.workers.adapters import pack_adapter
from tests import tiny, tiny_adapters
from tests.checkpoints import gguf_writer
from tests.models import helpers
from tests.models.generic import twins
from tests.models.helpers import TOKENS, distance
from tests.tiny_adapters import ALL_LINEAR, by_peft

TOLERANCE = 2e-3
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def adapted_logprobs(backend, folder, adapter, **options):
    model = helpers.load_on(backend, folder, sites=(sites := Sites()), **options)
    backend.allow_adapters(sites.matrices, len(TOKENS))
    packed = pack_adapter(backend, sites, read_adapter(str(adapter)))
    backend.select_adapters([(packed, len(TOKENS) // 2)])
    return helpers.model_logprobs(model, cuts=[len(TOKENS) // 2])


def on(device, precision="float32"):
    return open_backend(EngineConfig(model="", device=device, threads=1), precision)


def peft_logprobs(folder, adapter, **config):
    expected = by_peft(tiny.in_transformers(folder), adapter, TOKENS, **config)
    assert distance(expected, helpers.transformers_logprobs(folder)) > 100 * TOLERANCE
    return expected


def all_linear(family):
    if family == "nemotron_h":  # PEFT refuses its out_proj.
        return ALL_LINEAR | {"target_modules": ["in_proj", "q_proj", "up_proj", "down_proj"]}
    if family == "muse_glimmer":
        return ALL_LINEAR | {"exclude_modules": ".*vision.*"}
    if family == "gpt_oss":
        return ALL_LINEAR | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    return ALL_LINEAR


def family_cases(typical):
    marks = {name: pytest.mark.slow for name in typical}
    return [pytest.param(f, marks=marks.get(f, pytest.mark.thorough)) for f in tiny.FAMILIES]


@pytest.mark.parametrize(
    "family",
    family_cases(["gpt2", "phi3", "mixtral", "gpt_oss", "deepseek_v3", "qwen3_next", "gemma4_e"]),
)
def test_an_adapter_of_all_linear_layers_agrees_with_peft(family, tmp_path):
    folder = tiny.shared(family)
    expected = peft_logprobs(folder, tmp_path, **all_linear(family))
    whole = adapted_logprobs(on("cpu"), folder, tmp_path)
    assert distance(whole, expected) < TOLERANCE

    def rank(backend, group):
        return adapted_logprobs(backend, folder, tmp_path, group=group)

    assert torch.equal(helpers.on_ranks(2, rank)[0], whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        {"r": 1},
        {"r": 300, "lora_alpha": 30, "target_modules": ["k_proj", "up_proj"]},
        {"r": 6, "use_rslora": True, "target_modules": ["lm_head", "o_proj"]},
        ALL_LINEAR | {"rank_pattern": {"v_proj": 17, r"1\.mlp\..*": 2}},
        ALL_LINEAR | {"alpha_pattern": {"^model.layers.0.mlp.gate_proj": 40}, "safetensors": False},
    ],
    ids=["rank 1", "rank 300", "rsLoRA on the output layer", "ranks", "alphas in a .bin"],
)
def test_peft_s_settings_are_honoured(config, tiny_llama, tmp_path):
    expected = peft_logprobs(tiny_llama, tmp_path, **config)
    for device in helpers.DEVICES:
        assert distance(adapted_logprobs(on(device), tiny_llama, tmp_path), expected) < TOLERANCE


@pytest.mark.slow
def test_the_output_layer_is_adapted_without_the_embedding_that_it_is_tied_to(tiny_gpt2, tmp_path):
    expected = peft_logprobs(tiny_gpt2, tmp_path, target_modules=["lm_head"], lora_alpha=64)
    assert distance(adapted_logprobs(on("cpu"), tiny_gpt2, tmp_path), expected) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["opt", "olmoe"])
def test_a_model_on_transformers_code_agrees_with_peft(model_type, tmp_path):
    folder = twins.shared(model_type)
    expected = peft_logprobs(folder, tmp_path, **ALL_LINEAR)
    assert distance(adapted_logprobs(on("cpu"), folder, tmp_path), expected) < TOLERANCE


@pytest.mark.parametrize("stacked", [False, True])
def test_an_adapter_of_each_expert_equals_its_merged_weights(stacked, tmp_path):
    """transformers 4 had a module for each expert. Its checkpoints may since have been stacked."""
    folder = tiny.shared("qwen3_moe")
    adapter = tiny_adapters.build(tmp_path / "adapter", folder, size=0.1, only="experts")
    terms = load_file(adapter / "adapter_model.safetensors")

    def merged(tensors):
        for name in (name for name in tensors if "experts" in name):
            a, b = (terms[f"base_model.model.{name[:-7]}.lora_{f}.weight"] for f in "AB")
            tensors[name] = tensors[name] + 2 * b @ a
        return tensors

    expected = helpers.logprobs(helpers.edit_tensors(helpers.copy(folder, tmp_path / "m"), merged))
    if stacked:
        tiny.in_transformers(folder).save_pretrained(tmp_path / "s", save_original_format=False)
        folder = tmp_path / "s"
    assert distance(adapted_logprobs(on("cpu"), folder, adapter), expected) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("format", ["gptq-int4-act-order", "nvfp4"])
def test_an_adapter_over_quantized_weights_agrees_with_peft_over_their_values(format, tmp_path):
    folder, model = tiny.shared_quantized(format), tiny.in_transformers(tiny.shared_wide())
    with closing(StoredWeights(open_checkpoint(str(folder)))) as stored, torch.no_grad():
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear) and name != "lm_head":
                weight = stored.matrix(name, *module.weight.shape)
                module.weight.copy_(helpers.dense(weight, module.in_features))
    expected = by_peft(model, tmp_path, TOKENS, **ALL_LINEAR)
    assert distance(adapted_logprobs(on("reference"), folder, tmp_path), expected) < TOLERANCE
    # The CPU rounds a quantized matrix's inputs to 8 bits.
    error = helpers.divergence(adapted_logprobs(on("cpu"), folder, tmp_path), expected)
    assert error < 0.02 * helpers.divergence(helpers.logprobs(folder), expected)


@pytest.mark.parametrize("family", family_cases(["llama", "gpt_oss"]))
def test_an_adapter_of_the_original_model_fits_its_gguf_file(family, tmp_path):
    path, twin = gguf_writer.shared(family)
    expected = by_peft(tiny.in_transformers(twin), tmp_path, TOKENS, **all_linear(family))
    assert distance(adapted_logprobs(on("reference"), path, tmp_path), expected) < TOLERANCE


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, enable_lora=True, dtype="float16", threads=1, speculation=False) as llm:
        yield llm


def with_tensors(changes):
    def edit(folder):
        tensors = load_file(path := folder / "adapter_model.safetensors", backend="pread") | changes
        save_file({name: each for name, each in tensors.items() if each is not None}, path)

    return edit


def with_config(**changes):
    return lambda folder: helpers.edit_json(folder / "adapter_config.json", **changes)


def with_file(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def pair(module):
    return {
        f"{module}.lora_A.weight": torch.ones(4, 64),
        f"{module}.lora_B.weight": torch.ones(9, 4),
    }


FAULTS = {
    rf"{Q}.lora_A.weight has shape \[4, 65\].*\[4, 64\]": with_tensors(
        {f"{Q}.lora_A.weight": torch.ones(4, 65)}
    ),
    rf"{Q}.lora_B.weight has shape \[3, 4\]": with_tensors(
        {f"{Q}.lora_B.weight": torch.ones(3, 4)}
    ),
    rf"{Q}.lora_A.weight comes without its lora_B": with_tensors({f"{Q}.lora_B.weight": None}),
    rf"{Q}.lora_A.weight .* not finite in torch.float16": with_tensors(
        {f"{Q}.lora_A.weight": torch.full((4, 64), 1e6)}
    ),
    rf"{Q}.lora_A.weight is of type torch.int8": with_tensors(
        {f"{Q}.lora_A.weight": torch.ones(4, 64, dtype=torch.int8)}
    ),
    "layers.9.mlp.up_proj.lora_A.weight names no": with_tensors(pair("model.layers.9.mlp.up_proj")),
    "visual.qkv.lora_A.weight adapts an encoder": with_tensors(pair("model.visual.qkv")),
    "lm_head.weight is not the lora_A": with_tensors({"lm_head.weight": torch.ones(9, 64)}),
    "lora_embedding_A is not": with_tensors({"embed_tokens.lora_embedding_A": torch.ones(4, 9)}),
    r"lm_head.base_layer.weight has shape \[9, 64\]": with_tensors(
        {"lm_head.base_layer.weight": torch.ones(9, 64)}
    ),
    r"lora_A.weight has shape \[4, \d+\].*\[8, ": with_config(r=8),
    r"lora_A.weight has shape \[4, \d+\].*\[0, ": with_config(r=0),
    "use_dora is not supported": with_config(use_dora=True),
    "pissa_niter_4 changes the base": with_config(init_lora_weights="pissa_niter_4"),
    "a bias other than none": with_config(bias="lora_only"),
    "q_proj.base_layer.bias is not": with_tensors({f"{Q}.base_layer.bias": torch.ones(64)}),
    "peft_type is IA3": with_config(peft_type="IA3"),
    "is not a pattern": with_config(rank_pattern={"*": 2}),
    "lora_alpha": with_config(lora_alpha="high"),
    "not valid JSON": with_file("adapter_config.json", lambda text: text[:-3]),
    "truncated or damaged": with_file("adapter_model.safetensors", lambda data: data[:-3]),
    "has no weights": lambda folder: (folder / "adapter_model.safetensors").unlink(),
    "has no adapter_config.json": lambda folder: (folder / "adapter_config.json").unlink(),
}


@pytest.mark.parametrize("message", FAULTS, ids=range(len(FAULTS)))
def test_an_adapter_that_does_not_fit_is_refused_and_harms_nobody(
    message, llm, tiny_llama, tmp_path
):
    def answer(request):
        params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
        return llm.generate("The sky", params, False, lora_request=request)[0].outputs[0].logprobs

    good, _ = tiny_adapters.shared(tiny_llama)
    before = answer(good)
    FAULTS[message](tiny_adapters.build(tmp_path, tiny_llama))
    with pytest.raises(InvalidRequest, match=f"The adapter `bad` cannot be loaded.*{message}"):
        answer(LoRARequest("bad", 9, str(tmp_path)))
    assert answer(good) == before != answer(None)
