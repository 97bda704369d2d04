"""A wrong head still gives the right text, so its logits are checked against plain torch."""

import pytest

from surefoot.core.draws import Sampling
from tests import tiny, tiny_heads
from tests.engine.fake import submit
from tests.models.heads.support import serve, worst_error

REQUESTS = [
    submit(0, [50], 8),
    submit(1, range(40, 69), 10, sampling=Sampling(temperature=1.0)),  # Crosses a page's end.
]
SPECULATORS = {"speculators_model_type": "eagle3"}
VARIANTS = [
    ("eagle", {}),
    ("eagle", {"bias": False, "qkv_bias": True, "num_hidden_layers": 2}),
    ("eagle3", {}),
    ("eagle3", {"draft_vocab_size": tiny.VOCAB_SIZE}),
    ("eagle3", {"hidden_size": 224, "target_hidden_size": 64}),
    ("eagle3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}}),
    ("eagle3", SPECULATORS | {"norm_before_residual": True, "norm_before_fc": True}),
    ("eagle3", SPECULATORS | {"eagle_aux_hidden_state_layer_ids": [5, 0, 1], "fc_norm": True}),
    ("eagle3", SPECULATORS | {"model_type": "qwen3", "num_hidden_layers": 2, "norm_output": True}),
    ("mlp", {}),
    ("mlp", {"inner_dim": 0, "scale_input": True}),
    ("mlp", {"inner_dim": 40, "tie_weights": True, "n_predict": 4}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "settings"), VARIANTS, ids=str)
def test_each_layout_and_flag(kind, settings, tmp_path):
    target = tiny.shared("llama", num_hidden_layers=8)
    head = tiny_heads.build(tmp_path, kind, target, steps=0, **settings)
    oracle = tiny_heads.oracle(kind, head, target)
    for engine in ({}, {"enforce_eager": True}, {"device": "reference"}):
        assert worst_error(serve(target, head, REQUESTS, **engine).logits, oracle) < 1e-3


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("kind", ["eagle", "eagle3"])
@pytest.mark.slow
def test_each_family_hands_out_its_states(kind, family):
    target = tiny.shared(family)
    head = tiny_heads.shared(kind, target, steps=0)
    logits = serve(target, head, REQUESTS).logits
    assert worst_error(logits, tiny_heads.oracle(kind, head, target)) < 1e-3


@pytest.mark.parametrize("kind", tiny_heads.KINDS)
def test_a_head_is_quantized_by_default_and_stays_close(kind, tiny_llama):
    head = tiny_heads.shared(kind, tiny_llama)
    logits = serve(tiny_llama, head, REQUESTS, speculative_quantization="auto").logits
    assert 1e-3 < worst_error(logits, tiny_heads.oracle(kind, head, tiny_llama)) < 0.4
