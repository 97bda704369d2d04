"""Heads as they are published, heads that do not fit, and heads beside a sharded target."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from surefoot import LLM, SamplingParams
from surefoot.core.errors import CheckpointError, ConfigError
from tests import tiny, tiny_heads
from tests.frontend.helpers import totals
from tests.models.heads.support import serve, start, worst_error
from tests.models.heads.test_logits import REQUESTS


def edited(head, folder, tensors=lambda tensors: tensors, without=(), **settings):
    config = json.loads((head / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config.keys() - without}))
    stored = tensors(load_file(head / "model.safetensors"))
    save_file({name: t.clone() for name, t in stored.items()}, folder / "model.safetensors")
    return folder


def prefixed(prefix):
    return lambda tensors: {prefix + name: tensor for name, tensor in tensors.items()}


def assert_same_head(target, copy, original):
    ours, theirs = (serve(target, head, REQUESTS).logits for head in (copy, original))
    assert ours and ours.keys() == theirs.keys()
    assert all(torch.equal(row, theirs[node]) for node, row in ours.items())


def test_eagle_as_a_pickle_with_its_own_embedding(tiny_llama, tmp_path):
    head = tiny_heads.shared("eagle", tiny_llama)
    shutil.copy(head / "config.json", tmp_path)
    embedding = load_file(tiny_llama / "model.safetensors")["model.embed_tokens.weight"]
    extras = {"embed_tokens.weight": embedding, "layers.0.self_attn.rotary_emb.inv_freq": embedding}
    torch.save(load_file(head / "model.safetensors") | extras, tmp_path / "pytorch_model.bin")
    assert_same_head(tiny_llama, tmp_path, head)


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        ("eagle", {"tensors": prefixed("model."), "architectures": ["LlamaForCausalLMEagle"]}),
        ("eagle3", {"architectures": ["LlamaForCausalLMEagle3"]}),
        ("mlp", {"tensors": prefixed("speculator.")}),
    ],
)
def test_other_spellings(kind, edit, tiny_llama, tmp_path):
    head = tiny_heads.shared(kind, tiny_llama)
    assert_same_head(tiny_llama, edited(head, tmp_path, **edit), head)


@pytest.mark.parametrize(
    ("flag", "nested"),
    [("norm_before_fc", "norm_before_fc"), ("norm_output", "return_hidden_post_norm")],
)
def test_nvidia_nests_the_flags_of_an_eagle3(flag, nested, tiny_llama, tmp_path):
    head = tiny_heads.build(tmp_path / "head", "eagle3", tiny_llama, steps=0, **{flag: True})
    eagle_config = {nested: True, "use_last_layernorm": True, "parallel_draft_step": None}
    copy = edited(head, tmp_path, without={flag}, eagle_config=eagle_config)
    assert_same_head(tiny_llama, copy, head)


def test_an_eagle3_that_only_its_tensors_tell_from_a_llama(tiny_llama, tmp_path):
    size = {"draft_vocab_size": tiny.VOCAB_SIZE}
    head = tiny_heads.build(tmp_path / "head", "eagle3", tiny_llama, steps=0, **size)
    assert_same_head(tiny_llama, edited(head, tmp_path, without=size), head)


@pytest.mark.parametrize("kept", [(0, 1, 2), (2,)])
def test_tied_stages_may_be_stored_under_any_of_their_names(kept, tiny_llama, tmp_path, caplog):
    def copies(tensors):
        once = {name: tensors.pop(name) for name in ("proj.0.weight", "proj.1.weight")}
        return once | {n.replace(".0.", f".{i}."): t for n, t in tensors.items() for i in kept}

    head = tiny_heads.build(tmp_path / "head", "mlp", tiny_llama, steps=0, tie_weights=True)
    assert_same_head(tiny_llama, edited(head, tmp_path, copies), head)
    assert not caplog.records


@pytest.mark.parametrize("kind", tiny_heads.KINDS)
def test_a_head_may_come_with_a_tokenizer_or_without_weights(kind, tiny_llama, tmp_path):
    head = edited(tiny_heads.shared(kind, tiny_llama), tmp_path, architectures=[kind])
    tiny.tokenizer().save_pretrained(head)
    (head / "model.safetensors").unlink()
    settings = {"speculative_policy": "fixed", "lookup": False, "load_format": "dummy"}
    with LLM(tiny_llama, speculative_model=str(head), **settings) as llm:
        llm.generate("The sky", SamplingParams(max_tokens=4, ignore_eos=True), use_tqdm=False)
        assert totals(llm).spec_decode_num_draft_tokens > 0


@pytest.mark.parametrize("kind", tiny_heads.KINDS)
def test_a_head_for_another_model_is_refused_with_the_sizes(kind, tiny_llama):
    other = tiny.shared_wide("llama", vocab_padding=48)
    sizes = "hidden size of 64, not 128, and a vocabulary size of 400, not 448"
    with pytest.raises(ConfigError, match=f"does not fit .*{sizes}"):
        start(other, tiny_heads.shared(kind, tiny_llama))


@pytest.mark.parametrize(
    ("kind", "edit", "message"),
    [
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [0, 9]}, r"\[0, 9\], but there are 2"),
        ("eagle3", {"without": {"eagle_aux_hidden_state_layer_ids"}}, "but there are 2"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1]}, r"fc.weight has shape \[64, 128\]"),
        ("eagle3", {"tensors": lambda t: t | {"d2t": t["d2t"] + 99}}, "d2t leads to token ids"),
        ("eagle3", {"tensors": lambda t: {n: t[n] for n in t.keys() - {"d2t"}}}, "no tensor d2t"),
        ("eagle3", {"hidden_size": 96, "target_hidden_size": 64}, "hidden size of 96, not 64"),
        ("eagle3", {"norm_before_fc": True}, "no tensor input_norm.weight"),
        ("eagle3", {"speculators_model_type": "xpress"}, "kind that is not supported"),
        ("eagle3", {"architectures": ["PEagleDraftModel"]}, "kind that is not supported"),
        ("eagle3", {"architectures": ["DSpineDraftModel"]}, "kind that is not supported"),
        ("eagle3", {"ptd_token_id": 7}, "kind that is not supported"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, "state cannot be false"),
        ("eagle3", {"eagle_config": {"eh_proj_before_attn": True}}, "attn cannot be true"),
        ("eagle", {"architectures": ["MedusaModel"]}, "kind that is not supported"),
        ("eagle", {"num_attention_heads": "many"}, "num_attention_heads"),
        ("mlp", {"n_predict": 4}, "no tensor emb.3.weight"),
    ],
)
def test_a_damaged_head_is_refused_by_cause(kind, edit, message, tiny_llama, tmp_path):
    head = edited(tiny_heads.shared(kind, tiny_llama), tmp_path, **edit)
    with pytest.raises((ConfigError, CheckpointError), match=message):
        start(tiny_llama, head)


@pytest.mark.parametrize("kind", [*tiny_heads.KINDS, "dspark"])
def test_a_head_that_overflows_changes_no_text(kind, tiny_llama, tmp_path, caplog):
    def ruined(tensors):
        return {n: t * torch.inf if t.is_floating_point() else t for n, t in tensors.items()}

    head = tiny_heads.shared(kind, tiny_llama)
    served = serve(tiny_llama, edited(head, tmp_path, ruined), REQUESTS, lookup=True)
    assert served.answers == serve(tiny_llama, head, REQUESTS).answers
    assert caplog.text.count("logits are not finite") == 1


def test_a_head_stops_at_its_own_length(tiny_llama):
    head = tiny_heads.shared("eagle", tiny_llama)
    logits = serve(tiny_llama, head, REQUESTS, speculative_max_model_len=33).logits
    assert max(len(tokens) + len(path) for tokens, path in logits) == 33


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle", pytest.param("dflash2", marks=pytest.mark.thorough)])
def test_a_head_beside_a_sharded_target_has_whole_tables(kind, tiny_llama):
    head = tiny_heads.shared(kind, tiny_llama)
    logits = serve(tiny_llama, head, REQUESTS, tensor_parallel_size=2).logits
    assert worst_error(logits, tiny_heads.oracle(kind, head, tiny_llama)) < 1e-3
