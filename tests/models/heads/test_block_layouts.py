"""DFlash, DFlash2 and DSpark heads: their logits in each layout, and what is refused."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModel

from surefoot.core.errors import CheckpointError, ConfigError
from tests import tiny, tiny_heads
from tests.engine.fake import submit
from tests.models.heads.block_twin import GROUP, MASK, RANK, TAPS, TOP_K, Design, Twin, usual
from tests.models.heads.support import serve, start, worst_error
from tests.models.heads.test_logits import REQUESTS

SLIDING, FULL = "sliding_attention", "full_attention"
Z_LAB = {"architectures": ["DFlashDraftModel"], "block_size": 4}
NESTED = {"mask_token_id": MASK, "target_layer_ids": [0, 4]}
DFLASH2 = {"conv_kernel_size": TAPS, "conv_group_size": GROUP}
DFLASH2 |= {"selector_rank": RANK, "selector_top_k": TOP_K}
DEEPSPEC = NESTED | {"architectures": ["Qwen3DSparkModel"], "block_size": 4, "markov_rank": RANK}
SPECULATORS = {"aux_hidden_state_layer_ids": [1, 5], "mask_token_id": MASK, "block_size": 4}
SPECULATORS |= {"sliding_window_non_causal": False, "sample_from_anchor": False}
LAYOUTS = {
    "z-lab": ({"taps": (2, 6)}, Z_LAB | {"dflash_config": {"mask_token_id": MASK}}),
    "z-lab, a window": ({"window": 6, "causal": (SLIDING,)}, Z_LAB | {"dflash_config": NESTED}),
    "causal": ({"causal": (FULL,)}, Z_LAB | {"dflash_config": NESTED | {"causal": True}}),
    "DFlash2": (
        {"kind": "dflash2", "window": 6, "embedding_scale": 3.0, "logit_scale": 0.5, "cap": 2.0},
        {
            "architectures": ["DFlash2DraftModel"],
            "is_causal": False,
            "dflash_config": NESTED
            | DFLASH2
            | {"block_size": 4, "input_embedding_scale": 3.0, "output_multiplier": 0.5}
            | {"final_logit_softcapping": 2.0},
        },
    ),
    "DeepSpec's DFlash": ({"anchor_predicts": True}, DEEPSPEC | {"markov_rank": 0}),
    "DSpark": ({"kind": "dspark", "anchor_predicts": True}, DEEPSPEC),
    "DSpark, interleaved rope": (
        {"kind": "dspark", "interleaved": True},
        DEEPSPEC | {"rope_is_neox_style": False, "sample_from_anchor": False},
    ),
    "DSpark, Gemma 4": (
        {"kind": "dspark", "anchor_predicts": True, "family": "gemma4_text"}
        | {"embedding_scale": 8.0, "cap": 3.0},
        DEEPSPEC | {"architectures": ["Gemma4DSparkModel"], "final_logit_softcapping": 3.0},
    ),
    "speculators' DFlash": (
        {"window": 6, "causal": (SLIDING,), "vocabulary": 150},
        SPECULATORS | {"speculators_model_type": "dflash", "draft_vocab_size": 150},
    ),
    "speculators' DFlash2": (
        {"kind": "dflash2", "window": 6},
        SPECULATORS
        | DFLASH2
        | {"speculators_model_type": "dflash2", "sliding_window_non_causal": True},
    ),
    "speculators' DSpark": (
        {"kind": "dspark", "anchor_predicts": True, "vocabulary": 150},
        SPECULATORS
        | {"speculators_model_type": "dspark", "draft_vocab_size": 150}
        | {"markov_rank": RANK, "sample_from_anchor": True},
    ),
}


def deep_target():
    target = tiny.shared("llama", num_hidden_layers=8)
    return target, tiny.in_transformers(target).requires_grad_(False)


@pytest.mark.parametrize(
    "layout",
    [
        name if name in ("DFlash2", "DSpark") else pytest.param(name, marks=pytest.mark.slow)
        for name in LAYOUTS
    ],
)
def test_each_layout(layout, tmp_path, caplog):
    (target, model), (design, entries) = deep_target(), LAYOUTS[layout]
    twin = Twin(Design(**{"taps": (1, 5)} | design), model)
    head, oracle = twin.save(tmp_path, entries), twin.oracle()
    engines = [{}, {"device": "reference"}] if layout in ("DFlash2", "DSpark") else [{}]
    for engine in engines:
        logits = serve(target, head, REQUESTS, num_speculative_tokens=None, **engine).logits
        assert worst_error(logits, oracle) < 1e-3
    assert not caplog.records


@pytest.mark.slow
def test_muse_glimmers_assistant_against_transformers(tmp_path):
    target, model = deep_target()
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    block = NESTED | {"block_size": 4, "sliding_window": 6}
    assistant = AutoModel.from_config(
        AutoConfig.for_model("muse_glimmer_assistant", **sizes | block)
    ).requires_grad_(False)
    assistant.save_pretrained(tmp_path)

    def oracle(tokens, path):
        states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        context = torch.cat([states[1], states[5]], -1)[:, :-1]
        inputs = model.get_input_embeddings()(torch.tensor([[tokens[-1], MASK, MASK, MASK]]))
        at = torch.arange(len(tokens) + 3)
        near = (at[-4:, None] - at).abs() <= 6
        finals = assistant(inputs, context, {SLIDING: near[None, None]}, use_cache=False)
        return model.lm_head(finals.last_hidden_state[0, 1 + len(path)])

    assert worst_error(serve(target, tmp_path, REQUESTS).logits, oracle) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "limit", [{"num_speculative_tokens": 3}, {"speculative_num_draft_tokens": 4}], ids=str
)
def test_a_limit_on_the_draft_shortens_the_block(limit, tmp_path):
    (target, model), (design, entries) = deep_target(), usual("dflash2")
    twin = Twin(design, model)
    entries["dflash_config"]["block_size"] = 16
    settings = {"num_speculative_tokens": None, "speculative_eagle_topk": 1} | limit
    logits = serve(target, twin.save(tmp_path, entries), REQUESTS, **settings).logits
    assert worst_error(logits, twin.oracle(rows=4)) < 1e-3


@pytest.mark.slow
def test_more_blocks_than_one_pass_has_pages_for(tmp_path):
    """Each of these blocks reaches past the end of its sequence's page."""
    (target, model), (design, entries) = deep_target(), usual("dspark")
    twin = Twin(design, model)
    requests = [submit(i, [10 + i] * 30, 6) for i in range(20)]
    settings = {"max_total_tokens": 2048, "num_speculative_tokens": None}
    logits = serve(target, twin.save(tmp_path, entries), requests, **settings).logits
    roots = [node for node in logits if len(node[0]) == 31 and not node[1]]
    assert len(roots) == 20
    assert max((logits[node] - twin.oracle()(*node)).abs().max() for node in roots) < 1e-3


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"architectures": ["DFlashLagunaForCausalLM"]}, "kind that is not supported"),
        ({"architectures": ["K3DSparkModel"]}, "kind that is not supported"),
        ({"dflash_config": {"projector_type": "domino"}}, 'projector_type cannot be "domino"'),
        ({"markov_head_type": "rnn"}, "markov_head_type"),
        ({"mask_token_id": None}, "mask_token_id"),
        ({"mask_token_id": tiny.VOCAB_SIZE}, "mask_token_id 400 is not"),
        ({"target_layer_ids": [0, 9]}, r"reads layers \[1, 10\], but there are 2"),
        ({"target_layer_ids": [0]}, "fc.weight"),
        ({"hidden_size": 128}, "a hidden size of 128, not 64"),
        ({"block_size": 0}, "block_size"),
    ],
    ids=str,
)
def test_a_head_that_cannot_be_honoured_is_refused_by_cause(entries, message, tiny_llama, tmp_path):
    source = tiny_heads.shared("dspark", tiny_llama, steps=0)
    config = json.loads((source / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | entries))
    (tmp_path / "model.safetensors").symlink_to(source / "model.safetensors")
    with pytest.raises((ConfigError, CheckpointError), match=message):
        start(tiny_llama, tmp_path)
