"""Tiny pooling models, saved by transformers itself, and their results in transformers."""

import functools
import json
import shutil

import torch

from tests import tiny

CONTEXT = 96
TEXTS = [
    "The sky is blue.",
    "Once upon a time there was a little goat that lived in the mountains and never lost its "
    "footing, and the quick brown fox jumps over the lazy dog.",
    "café 🙂 <pad> one",
    "Once upon a time there was a little goat that lived in the mountains. Hello world!",
    "a",
]
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "vocab_size": tiny.VOCAB_SIZE}


def _encoder_tokenizer(with_types):
    """The tiny vocabulary, with BERT's special tokens around a text or a pair. Id 1 pads."""
    from tokenizers import Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    source = tiny.tokenizer().backend_tokenizer.to_str()
    for old, new in zip(tiny.SPECIAL_TOKENS, ("<s>", "<pad>", "</s>"), strict=True):
        source = source.replace(old, new)
    backend = Tokenizer.from_str(source)
    pair = "<s> $A </s> $B:1 </s>:1" if with_types else "<s> $A </s> </s> $B:0 </s>"
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", pair, [("<s>", 0), ("</s>", 2)]
    )
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * with_types
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="<pad>", model_input_names=names
    )


@functools.cache
def twin(architecture, **settings):
    """Its folder. Do not change the files."""
    import transformers

    kind, folder = getattr(transformers, architecture), tiny.scratch_folder() / architecture
    model_type = kind.config_class.model_type
    is_encoder = model_type in ("bert", "xlm-roberta", "mpnet")
    own = {"max_position_embeddings": CONTEXT + 2 * (model_type in ("xlm-roberta", "mpnet"))}
    own |= {} if is_encoder else {"num_key_value_heads": 2, "head_dim": 16}
    model = kind(kind.config_class(**_SIZES | own | settings))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:
            parameter.data = 0.2 * noise + name.endswith("weight")
        else:
            is_table = "embed" in name or "relative" in name
            parameter.data = noise if is_table else noise / parameter.shape[1] ** 0.5
    model.save_pretrained(folder)
    tokenizer = _encoder_tokenizer(model_type == "bert") if is_encoder else tiny.tokenizer()
    tokenizer.save_pretrained(folder)
    return folder


@functools.cache
def loaded(folder):
    import transformers

    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32).eval()
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def expected(folder, *texts, **tokenizing):
    """transformers' logits for one text or a pair. Of a model without a head, its final states."""
    model, tokenizer = loaded(folder)
    output = model(**tokenizer(*texts, return_tensors="pt", **tokenizing))
    return output["logits" if "logits" in output else "last_hidden_state"][0]


def copy(folder, target, files=(), **config):
    """A copy with more entries in its config, and more files: pairs of a path and its JSON."""
    shutil.copytree(folder, target)
    merged = json.loads((folder / "config.json").read_text()) | config
    for path, content in [("config.json", merged), *dict(files).items()]:
        (target / path).parent.mkdir(exist_ok=True)
        (target / path).write_text(json.dumps(content))
    return target


def modules(*names):
    """The modules.json of sentence-transformers."""
    paths = ["", *(f"{i}_{name}" for i, name in enumerate(names, 1))]
    types = [f"sentence_transformers.models.{name}" for name in ("Transformer", *names)]
    return [{"path": path, "type": type} for path, type in zip(paths, types, strict=True)]
