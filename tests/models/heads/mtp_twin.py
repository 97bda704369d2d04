"""An MTP head that transformers' `MtpLayer` computes, and its tensors under the published names."""

import copy
import tempfile
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpLayer

from tests.models.heads.plain import Plain

# For each form: the key in config.json, its blocks, and what it calls the parts of `MtpLayer`.
FORMS = {
    "qwen": (
        "mtp_num_hidden_layers",
        ["mtp.layers.0"],
        {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"}
        | {"eh_proj": "mtp.fc", "post_norm": "mtp.norm"},
    ),
    "deepseek": (
        "num_nextn_predict_layers",
        ["model.layers.{L}"],
        {part: "model.layers.{L}." + part for part in ("enorm", "hnorm", "eh_proj")}
        | {"post_norm": "model.layers.{L}.shared_head.norm"},
    ),
    "nemotron": (
        "num_nextn_predict_layers",
        ["mtp.layers.0", "mtp.layers.1"],
        {part: f"mtp.layers.0.{part}" for part in ("enorm", "hnorm", "eh_proj")}
        | {"post_norm": "mtp.layers.1.final_layernorm"},
    ),
}
_LEAST_ROWS = 40  # transformers gives a short sequence other rope factors than a long one.


class _Blocks(torch.nn.ModuleList):
    def forward(self, x, arguments, **unused):
        for block, (positional, keywords) in zip(self, arguments, strict=True):
            x = block(x, *positional, **keywords)
        return x


class Mtp(Plain):
    def __init__(self, model, generator):
        self.model, self.decoder = model, model.get_decoder()
        self.like = _layers_to_copy(model.config)
        blocks = _Blocks(copy.deepcopy(self.decoder.layers[index]) for index in self.like)
        norm = [part for name, part in self.decoder.named_children() if "norm" in name][-1]
        sizes = SimpleNamespace(hidden_size=model.config.hidden_size, rms_norm_eps=None)
        self.layer = MtpLayer(sizes, lambda *_: blocks, lambda *_, eps: copy.deepcopy(norm), 0)
        self.layer.eh_proj.weight.data.normal_(0, sizes.hidden_size**-0.5 / 2, generator=generator)
        for weight in self.layer.parameters():  # So that none equals the target's, or another.
            weight.data += 0.5 * weight.std() * torch.randn(weight.shape, generator=generator)
        self._arguments = {}

    def step(self, depth, states, tokens):
        rows = tokens.shape[-1]
        padding = max(_LEAST_ROWS - rows, 0)
        embedded = self.model.get_input_embeddings()(tokens)
        inputs = (
            torch.nn.functional.pad(x.reshape(-1, *x.shape[-2:]), (0, 0, 0, padding))
            for x in (embedded, states)
        )
        arguments = self._block_arguments(rows + padding)
        x = self.layer(*inputs, None, None, None, None, arguments=arguments)[:, :rows]
        x = x.reshape(states.shape)
        return self.model.get_output_embeddings()(x), x

    def published(self, form):
        """The config's new entries, and the tensors."""
        key, blocks, parts = FORMS[form]
        tensors = {
            f"{name}.{kind}": tensor
            for part, name in parts.items()
            for kind, tensor in getattr(self.layer, part).named_parameters()
        }
        # transformers renames a layer's tensors as it saves a model, so the blocks go into one.
        carrier = copy.deepcopy(self.model)
        for index, block in zip(self.like, self.layer.mtp_block, strict=True):
            carrier.get_decoder().layers[index] = block
        with tempfile.TemporaryDirectory() as folder:
            carrier.save_pretrained(folder)
            for name, tensor in load_file(f"{folder}/model.safetensors").items():
                for index, block in zip(self.like, blocks, strict=True):
                    if rest := name.partition(f".layers.{index}.")[2]:
                        tensors[f"{block}.{rest}"] = tensor
        layers = len(self.decoder.layers)
        return {key: 1}, {name.format(L=layers): t.detach().clone() for name, t in tensors.items()}

    def _block_arguments(self, rows):
        """The masks and the rope that the target gives the layers that were copied."""
        if rows not in self._arguments:
            seen = {}

            def note(layer, positional, keywords):
                seen[layer] = positional[1:], keywords

            layers = [self.decoder.layers[index] for index in self.like]
            hooks = [layer.register_forward_pre_hook(note, with_kwargs=True) for layer in layers]
            self.decoder(torch.zeros(1, rows, dtype=torch.long), use_cache=False)
            for hook in hooks:
                hook.remove()
            self._arguments[rows] = [seen[layer] for layer in layers]
        return self._arguments[rows]


def _layers_to_copy(config):
    kinds = list(getattr(config, "layer_types", None) or ["full_attention"])
    wanted = ["full_attention", "moe"] if config.model_type == "nemotron_h" else ["full_attention"]
    return [config.num_hidden_layers - 1 - kinds[::-1].index(kind) for kind in wanted]
