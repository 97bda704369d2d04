"""Tiny draft heads in their published layouts, trained for a moment on a tiny float target.

    head = tiny_heads.shared("eagle", tiny.shared("llama"))
    model = tiny_heads.with_mtp(tiny.shared("qwen3_5"))

Their guesses are right often enough to be accepted. Importing this module is cheap.
"""

import functools
import json
import shutil
from pathlib import Path

from tests import tiny

KINDS = ("eagle", "eagle3", "mlp")
BLOCK_KINDS = ("dflash", "dflash2", "dspark")
_MTP_FORMS = {"qwen3_5": "qwen", "qwen3_next": "qwen", "nemotron_h": "nemotron"}
_LESSON = 40  # Tokens.
_STEPS = 30


@functools.cache
def shared(kind, target, **options):
    """`build`, once per process. Do not change the files."""
    return build(tiny.scratch_folder() / f"tiny-{kind}", kind, target, **options)


def build(folder, kind, target, *, steps=_STEPS, **settings):
    """`settings` go into the config. With no `steps`, the head stays random."""
    import torch
    from safetensors.torch import save_file

    if kind in BLOCK_KINDS:
        twin, entries = _block_twin(kind, target, steps)
        return twin.save(Path(folder), entries | settings)
    config, shapes = _LAYOUTS[kind](_model(target).config.get_text_config(), settings)
    generator = torch.Generator().manual_seed(0)
    tensors = {name: _random(name, shape, generator) for name, shape in shapes.items()}
    if "lm_head.weight" in shapes:
        tensors |= _draft_vocabulary(_model(target), *shapes["lm_head.weight"], generator)
    if kind == "eagle3" and steps:
        _attend_to_self(tensors)
    _train(_plain(kind, config, tensors, target), tensors, target, steps, generator)

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: t.detach() for name, t in tensors.items()}, folder / "model.safetensors")
    return folder


def oracle(kind, folder, target):
    """A function of a sequence's tokens and a drafted path: the head's logits, in plain torch."""
    from safetensors.torch import load_file

    if kind in BLOCK_KINDS:
        return _block_twin(kind, target, _STEPS)[0].oracle()
    config = json.loads((folder / "config.json").read_text())
    return _oracle(_plain(kind, config, load_file(folder / "model.safetensors"), target), target)


@functools.cache
def with_mtp(target, form=None, steps=30):
    """A copy of an unsharded float `target` with an MTP head, by default in its family's form.

    It is built once per process. Do not change the files.
    """
    from safetensors.torch import load_file, save_file

    folder = Path(shutil.copytree(target, tiny.scratch_folder() / f"{target.name}-mtp"))
    config = json.loads((folder / "config.json").read_text())
    usual = (form for start, form in _MTP_FORMS.items() if config["model_type"].startswith(start))
    entries, tensors = _mtp(target, steps).published(form or next(usual, "deepseek"))
    config.get("text_config", config).update(entries)
    (folder / "config.json").write_text(json.dumps(config))
    stored = load_file(target / "model.safetensors")
    dtype = next(iter(stored.values())).dtype
    stored |= {name: tensor.to(dtype) for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def mtp_oracle(target, steps=30):
    """Like `oracle`, for `with_mtp(target, steps=steps)`, by transformers' `MtpLayer`."""
    return _oracle(_mtp(target, steps), target)


@functools.cache
def _mtp(target, steps):
    import torch

    from tests.models.heads.mtp_twin import Mtp

    generator = torch.Generator().manual_seed(0)
    with torch.random.fork_rng():
        head = Mtp(_model(target), generator)
    _train(head, dict(head.layer.named_parameters()), target, steps, generator)
    head.layer.requires_grad_(False)
    return head


@functools.cache
def _block_twin(kind, target, steps):
    from tests.models.heads.block_twin import Twin, usual

    design, entries = usual(kind)
    return Twin(design, _model(target)).fit(_lessons(target)[0], steps), entries


def _oracle(head, target):
    import torch

    @functools.cache
    def states(tokens):
        # Padded, since transformers gives a short sequence other rope factors than a long one.
        padded = torch.tensor([tokens + (0,) * (_LESSON - len(tokens))])
        return [layer[0] for layer in _run(target, padded).hidden_states]

    return lambda tokens, path: head.draft(states(tokens), tokens, path)


@functools.cache
def _model(target):
    import torch
    from transformers import AutoModelForCausalLM

    # This leaves out Qwen3.5's image encoder, so that an MTP head finds the layers to copy.
    load = (
        AutoModelForCausalLM.from_pretrained if "qwen3_5" in target.name else tiny.in_transformers
    )
    return load(target, dtype=torch.float32).requires_grad_(False)


def _run(target, tokens):
    return _model(target)(tokens, output_hidden_states=True)


def _plain(kind, config, tensors, target):
    from tests.models.heads import plain

    model = _model(target)
    tables = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    kinds = {"eagle": plain.Eagle, "eagle3": plain.Eagle3, "mlp": plain.Mlp}
    return kinds[kind](config, tensors, *tables)


def _decoder(target, settings):
    """Its heads and its rope are not the target's."""
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
    config |= {"hidden_size": target.hidden_size, "vocab_size": target.vocab_size}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    return config | {"intermediate_size": 96, "rms_norm_eps": 1e-5, "rope_theta": 500.0} | settings


def _layers(config, first, first_inputs):
    hidden, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    shapes = {}
    for index in range(config["num_hidden_layers"]):
        name, inputs = (f"layers.{index}", hidden) if index else (first, first_inputs)
        layer = {"input_layernorm.weight": [hidden], "post_attention_layernorm.weight": [hidden]}
        for part, outputs in zip("qkv", (queries, keys, keys), strict=True):
            layer[f"self_attn.{part}_proj.weight"] = [outputs, inputs]
            if config.get("qkv_bias"):
                layer[f"self_attn.{part}_proj.bias"] = [outputs]
        if config["model_type"] == "qwen3":
            layer |= {f"self_attn.{part}_norm.weight": [size] for part in "qk"}
        layer |= {"self_attn.o_proj.weight": [hidden, queries]}
        layer |= {f"mlp.{part}_proj.weight": [inner, hidden] for part in ("gate", "up")}
        layer |= {"mlp.down_proj.weight": [hidden, inner]}
        shapes |= {f"{name}.{key}": shape for key, shape in layer.items()}
    return shapes


def _eagle(target, settings):
    config = _decoder(target, settings)
    hidden = config["hidden_size"]
    shapes = _layers(config, "layers.0", hidden) | {"fc.weight": [hidden, 2 * hidden]}
    del shapes["layers.0.input_layernorm.weight"]
    return config, shapes | ({"fc.bias": [hidden]} if config.get("bias", True) else {})


def _eagle3(target, settings):
    """The original layout, unless `speculators_model_type` is given."""
    config = _decoder(target, {"draft_vocab_size": target.vocab_size - 16} | settings)
    taps = 3
    if target.num_hidden_layers < 7:  # Too few for the usual three.
        taps = target.num_hidden_layers
        config["eagle_aux_hidden_state_layer_ids"] = list(range(taps))
    hidden, theirs = config["hidden_size"], target.hidden_size
    first = "layers.0" if "speculators_model_type" in config else "midlayer"
    shapes = _layers(config, first, 2 * hidden) | {"fc.weight": [hidden, taps * theirs]}
    shapes |= {f"{first}.hidden_norm.weight": [hidden], "norm.weight": [hidden]}
    shapes |= {"lm_head.weight": [config["draft_vocab_size"], hidden]}
    if hidden != theirs:
        shapes["embed_tokens.weight"] = [config["vocab_size"], hidden]
    if config.get("norm_before_fc"):
        shapes["input_norm.weight"] = [taps * theirs]
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{i}.weight": [theirs] for i in range(taps)}
    if first == "layers.0":
        layer = {key: config.pop(key) for key in _decoder(target, {})}
        config |= {"architectures": ["Eagle3Speculator"], "transformer_layer_config": layer}
    return config, shapes


def _mlp(target, settings):
    config = {"model_type": "mlp_speculator", "vocab_size": target.vocab_size, "n_predict": 3}
    config |= {"emb_dim": target.hidden_size, "inner_dim": 96} | settings
    inner, tied = config["inner_dim"] or config["emb_dim"], config.get("tie_weights")
    shapes = {"proj.0.weight": [inner, config["emb_dim"]]}
    for i in range(1, 2 if tied else config["n_predict"]):
        shapes[f"proj.{i}.weight"] = [inner, inner]
    for i in range(1 if tied else config["n_predict"]):
        shapes |= {f"{part}.{i}.weight": [config["vocab_size"], inner] for part in ("emb", "head")}
        shapes |= {f"ln.{i}.{part}": [inner] for part in ("weight", "bias")}
    return config, shapes


_LAYOUTS = {"eagle": _eagle, "eagle3": _eagle3, "mlp": _mlp}


def _random(name, shape, generator):
    import torch

    noise = torch.randn(shape, generator=generator)
    if len(shape) > 1:
        return 0.5 * noise / shape[-1] ** 0.5
    return 0.2 * noise + name.endswith("weight")


def _draft_vocabulary(model, size, width, generator):
    """Some of the tokens, and where it can, the target's output layer for them."""
    import torch

    output = model.get_output_embeddings().weight
    ids = torch.randperm(len(output), generator=generator)[:size].sort().values
    tensors = {"lm_head.weight": output[ids]} if width == output.shape[1] else {}
    if size < len(output):
        covered = torch.zeros(len(output), dtype=torch.bool).index_fill(0, ids, True)
        tensors |= {"d2t": ids - torch.arange(size), "t2d": covered}
    return tensors


def _attend_to_self(tensors):
    """EAGLE-3 sees its token only through attention, which is slow to learn that from nothing."""
    for name in [name for name in tensors if name.endswith("k_proj.weight")]:
        query = name.replace("k_proj", "q_proj")
        tensors[name] *= 3
        tensors[query] = tensors[name].repeat(len(tensors[query]) // len(tensors[name]), 1)


@functools.cache
def _lessons(target):
    """A random model has no language of its own, so random tokens do as well as any."""
    import torch

    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(tiny.VOCAB_SIZE, (96, _LESSON), generator=generator)
    result = _run(target, tokens)
    return tokens, result.hidden_states, result.logits.softmax(-1)


def _train(head, tensors, target, steps, generator):
    import torch

    weights = [t.requires_grad_() for t in tensors.values() if t.is_floating_point()]
    optimizer = torch.optim.Adam(weights, lr=0.02, betas=(0.8, 0.95), fused=True)
    for _ in range(steps):
        tokens, states, chances = _lessons(target)
        batch = torch.randint(len(tokens), (8,), generator=generator)
        rows, loss = head.first([layer[batch] for layer in states]), 0
        for depth in range(2):
            logits, rows = head.step(depth, rows[:, :-1], tokens[batch, depth + 1 :])
            wanted = chances[batch, depth + 1 :] * (logits > -1e29)
            loss -= (wanted * logits.log_softmax(-1)).sum(-1).mean() / (1 + depth)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
