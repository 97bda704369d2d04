"""Through transformers' code, a model gives transformers' logprobs, or is refused with a cause."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.olmo2 import modeling_olmo2

from surefoot.checkpoints import open_checkpoint
from surefoot.core.batch import Span
from surefoot.core.errors import CheckpointError
from surefoot.models import load_model
from surefoot.models.caches import Caches
from tests import tiny
from tests.checkpoints import packers
from tests.models.generic import twins
from tests.models.helpers import (
    TOKENS,
    copy,
    distance,
    divergence,
    edit_tensors,
    load,
    load_on,
    logprobs,
    model_logprobs,
    on_ranks,
)
from tests.models.test_real_models import oracle

UNEVEN = [1, 2, 3, 10, 11, 50, 79]

# What each brings, beside its own norms and rope.
SERVED = [
    "olmo3",  # Windows in some layers.
    "qwen2_moe",  # Experts stored one by one, and a gate of one output.
    "cohere2",  # Scaled logits.
    "opt",  # Learned positions, and biases.
    "minicpm3",  # Values that are narrower than keys.
    "falcon",  # It multiplies by `weight.T`.
    "granite_swa",  # Sinks.
    "mistral3",  # An image encoder, which is left out.
]
ALSO_SERVED = """olmo2 cohere granite stablelm starcoder2 phi gemma glm4 exaone4 olmoe ernie4_5
ernie4_5_moe seed_oss apertus gpt_bigcode aria_text dory"""
SERVED += [pytest.param(each, marks=pytest.mark.thorough) for each in ALSO_SERVED.split()]


def check(model, folder):
    halves = model_logprobs(model)
    assert distance(halves, twins.expected_logprobs(folder)) < 1e-3
    assert torch.equal(halves, model_logprobs(model, cuts=UNEVEN))


@pytest.mark.parametrize("model_type", SERVED)
def test_logprobs_match_and_their_bits_do_not_depend_on_the_chunks(model_type, caplog):
    folder = twins.shared(model_type)
    check(load(folder, "cpu")[1], folder)
    assert "runs on the model code of transformers" in caplog.text
    assert "bits do not depend on its batch" in caplog.text
    assert "not used" not in caplog.text


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", twins.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_causal_model_is_right_or_refused(model_type, tmp_path):
    try:
        twins.build(tmp_path, model_type)
    except Exception as error:
        pytest.skip(f"transformers cannot build it from our small sizes: {error}")
    checkpoint = open_checkpoint(str(tmp_path))
    checkpoint.model_impl = "transformers"
    try:
        model = load_model(checkpoint, load(tiny.shared(), "cpu")[0], max_model_len=512)
    except CheckpointError as error:
        assert checkpoint.architectures[0] in str(error)
    else:
        check(model, tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", ["ibm-granite/granite-4.0-350m", "allenai/OLMo-2-0425-1B-Instruct"]
)
def test_real_models_match_transformers(name):
    tokens, expected, _ = oracle(name)
    assert distance(logprobs(name, "cpu", tokens), expected) < 1e-3


def test_longrope_keeps_its_frequencies_while_a_sequence_grows(caplog):
    folder = tiny.shared("phi3")  # The first chunks lie within its original context.
    checkpoint = open_checkpoint(str(folder))
    checkpoint.model_impl = "transformers"
    check(load_model(checkpoint, load(folder)[0], max_model_len=128), folder)
    assert "uses the longrope rope frequencies for long sequences" in caplog.text


@pytest.mark.parametrize(("length", "warns"), [(64, False), (65, True)])
def test_the_log_says_when_short_prompts_get_long_frequencies(length, warns, tmp_path, caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    twins.config("olmo2", rope_parameters=rope, max_position_embeddings=64).save_pretrained(
        tmp_path
    )
    load(tmp_path, dummy=True, max_model_len=length)
    assert ("To match those, give --max-model-len 64." in caplog.text) == warns


@pytest.mark.parametrize(
    ("model_type", "size"), [("qwen2_moe", 3), pytest.param("opt", 2, marks=pytest.mark.thorough)]
)
def test_ranks_share_the_matrices_and_the_heads(model_type, size):
    folder = twins.shared(model_type)
    whole = load(folder, "cpu")[1]

    def rank(backend, group):
        model = load_on(backend, folder, group=group)
        return model_logprobs(model), model.weight_bytes

    results, sizes = zip(*on_ranks(size, rank), strict=True)
    assert torch.equal(results[0], model_logprobs(whole))
    assert max(sizes) < 0.7 * whole.weight_bytes


def test_quantization_at_load_and_as_published(tmp_path):
    folder = twins.shared("olmoe", hidden_size=128, intermediate_size=128)
    floats, rounded = load(folder)[1], load(folder, quantization="int8")[1]
    assert rounded.weight_bytes < 0.3 * floats.weight_bytes
    assert 0 < divergence(model_logprobs(rounded), model_logprobs(floats)) < 0.01

    packed, dense = tmp_path / "packed", tmp_path / "dense"
    packers.quantize_checkpoint(folder, packed, *packers.FORMATS["gptq-int4-act-order"], dense)
    assert distance(logprobs(packed), twins.expected_logprobs(dense)) < 1e-3


def refusal(folder, **options):
    with pytest.raises(CheckpointError) as caught:
        load(folder, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("bloom", {}, "no attention that goes through transformers' attention interface"),
        ("falcon", {"alibi": True}, "computes its own attention mask, as for ALiBi"),
        ("jamba", {}, "recurrent or convolutional layers, such as model.layers.0.mamba"),
        ("minimax", {}, "model.layers.1.self_attn"),
        ("gemma2", {}, "caps its attention scores"),
        ("bert", {}, "attend to later ones"),
        ("roberta", {"is_decoder": True}, "counts positions in its own way"),
        ("llama4_text", {}, "stacked matrices outside transformers' experts interface"),
        ("deepseek_v4", {}, "an activation that ours lack"),
    ],
)
def test_a_refusal_names_the_model_and_the_cause_before_it_needs_weights(
    model_type, settings, cause, tmp_path
):
    twins.config(model_type, **settings).save_pretrained(tmp_path)
    name = twins.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
    message = refusal(tmp_path)
    assert f"{name} cannot be served through transformers: " in message and cause in message


def test_a_context_beyond_the_learned_positions_is_refused():
    assert "fewer than 600 positions" in refusal(twins.shared("opt"), max_model_len=600)


def add_earlier_tokens(module, x):
    return x + 0.01 * x.cumsum(1)


def scale_far_positions(module, x):
    return x * (1 + torch.arange(x.shape[1])[:, None] // 300)


def add_other_requests(module, x):
    return x + x.mean((0, 1))


def read_a_matrix(module, x):
    return x + module.down_proj.weight[:, 0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (add_earlier_tokens, r"model.layers.0.mlp (Olmo2MLP) gives other results"),
        (scale_far_positions, "takes positions from the length of its input"),
        (add_other_requests, "depends on the other requests of its batch"),
        (read_a_matrix, r"model.layers.0.mlp (Olmo2MLP) gives other results"),
    ],
)
def test_the_check_catches_code_that_it_has_never_seen(change, cause, monkeypatch):
    folder, forward = twins.shared("olmo2"), modeling_olmo2.Olmo2MLP.forward
    monkeypatch.setattr(modeling_olmo2.Olmo2MLP, "forward", lambda m, x: change(m, forward(m, x)))
    assert cause in refusal(folder)


def test_the_log_says_so_if_the_bits_depend_on_the_batch(monkeypatch, caplog):
    folder, forward = twins.shared("olmo2"), modeling_olmo2.Olmo2MLP.forward
    monkeypatch.setattr(
        modeling_olmo2.Olmo2MLP, "forward", lambda m, x: forward(m, x) * (1 + 1e-6 * len(x))
    )
    load(folder)
    assert "bits may depend on its batch" in caplog.text


def test_missing_and_stray_tensors_are_refused(tmp_path):
    source, norm = twins.shared("olmo2"), "model.layers.1.self_attn.q_norm.weight"
    lacking = edit_tensors(
        copy(source, tmp_path / "a"), lambda t: {k: t[k] for k in t.keys() - {norm}}
    )
    assert f"has no tensor {norm}" in refusal(lacking)
    assert "has no place in the model" in refusal(copy(source, tmp_path / "b", num_hidden_layers=3))


def test_a_checkpoint_cannot_name_code_to_run(tmp_path):
    source, code = twins.shared("olmo2"), {"AutoModelForCausalLM": "own.OwnForCausalLM"}
    kernels = dict.fromkeys(["attn_implementation", "_attn_implementation"], "/no/such/kernel")
    folder = copy(source, tmp_path / "known", auto_map=code, **kernels)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert torch.equal(logprobs(folder), logprobs(source))

    unknown = copy(folder, tmp_path / "own", architectures=["OwnForCausalLM"])
    assert "a checkpoint's own code is never run" in refusal(unknown)
    assert not (tmp_path / "ran").exists()


def test_taps_are_the_states_that_transformers_has():
    folder = twins.shared("olmo3")
    model, theirs = load(folder)[1], AutoModelForCausalLM.from_pretrained(folder)
    last = []
    theirs.model.layers[-1].register_forward_hook(lambda layer, inputs, x: last.append(x))
    states = theirs(torch.tensor([TOKENS[:9]]), output_hidden_states=True).hidden_states
    caches = Caches(model.ops, model.keeps, 1).layers
    ours = model.compile(caches, 9, True, taps=(0, 2, 4))([Span([0], 0, TOKENS[:9])])
    assert (
        distance(ours, torch.cat([states[-1], states[0], states[2], *last], -1)[0].detach()) < 1e-4
    )
