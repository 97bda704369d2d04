"""The files that sentence-transformers keeps beside a model: its modules, prompts and length."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from surefoot.checkpoints.files import Files, check_file_type, printable, read_json
from surefoot.core.errors import CheckpointError
from surefoot.core.pooling import Dense, Method, Pooler

T = TypeVar("T")
_Size = Annotated[int, Meta(gt=0, le=2**31 - 1)]
_TokenId = Annotated[int, Meta(ge=0)]

_METHODS: dict[str, Method] = {
    "cls": "cls",
    "lasttoken": "last",
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len",
    "max": "max",
}
_ACTIVATIONS: dict[str, Literal["tanh", "relu"] | None]
_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "Identity": None}
# The modules that may follow the transformer, in order. Dropout does nothing here.
_ORDERS = re.compile(r"Transformer( Pooling( Dense)*( Normalize)?| LogitScore)?")


class Module(Struct):
    type: str
    path: Annotated[str, Meta(pattern=r"^(\w[\w.-]*)?$")] = ""

    @property
    def name(self) -> str:
        return self.type.rpartition(".")[2]


class _Dense(Struct):
    out_features: _Size
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: Literal[False] = False


class _LogitScore(Struct):
    true_token_id: _TokenId
    false_token_id: _TokenId | None = None


class _Transformer(Struct):
    max_seq_length: _Size | None = None
    do_lower_case: bool = False


class _Model(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


def read_modules(files: Files) -> list[Module]:
    """Empty if sentence-transformers did not save this model."""
    if (path := files.optional("modules.json")) is None:
        return []
    check_file_type(path)
    try:
        modules = msgspec.json.decode(path.read_bytes().decode("utf-8-sig"), type=list[Module])
    except ValueError as error:
        raise CheckpointError(f"{path} is not a list of modules: {error}.") from error
    modules = [module for module in modules if module.name != "Dropout"]
    if not _ORDERS.fullmatch(names := " ".join(module.name for module in modules)):
        raise CheckpointError(
            f"{path} lists the modules {printable(names)}. Supported: a Transformer, and then "
            "either LogitScore, or Pooling with any Dense and Normalize."
        )
    return modules


def with_modules(pooler: Pooler, files: Files, modules: list[Module]) -> Pooler:
    """`pooler`, with all that these modules and their settings say."""
    text = _optional(files, "sentence_bert_config.json", _Transformer)
    model = _optional(files, "config_sentence_transformers.json", _Model)
    prompts = {name: prompt or "" for name, prompt in model.prompts.items()}
    if model.default_prompt_name not in (None, *prompts):
        raise CheckpointError(
            f"{files.name}: config_sentence_transformers.json lacks its default prompt, "
            f"{model.default_prompt_name!r}."
        )
    pooler = replace(
        pooler,
        max_tokens=text.max_seq_length or pooler.max_tokens,
        lower_case=text.do_lower_case,
        prompts=prompts,
        default_prompt=model.default_prompt_name,
    )
    for module in modules:
        if module.name == "Pooling":
            pooler = _with_pooling(pooler, _config_path(files, module))
        elif module.name == "Dense":
            pooler = replace(pooler, dense=(*pooler.dense, _dense(files, module)))
        elif module.name == "Normalize":
            pooler = replace(pooler, activate=True)
        elif module.name == "LogitScore":
            score = _parse(_config_path(files, module), _LogitScore)
            tokens = score.false_token_id, score.true_token_id
            pooler = replace(pooler, label_tokens=tuple(id for id in tokens if id is not None))
    return with_activation(pooler, model.activation_fn)


def with_activation(pooler: Pooler, name: object) -> Pooler:
    """`name` is the class, if any, that a cross-encoder applies to its logits by default."""
    if name is None or pooler.kind != "classify":
        return pooler
    match str(name).rpartition(".")[2]:
        case "Identity":
            return replace(pooler, activate=False)
        case "Sigmoid":
            return replace(pooler, finish="sigmoid", activate=True)
        case "Softmax":
            return replace(pooler, finish="softmax", activate=True)
    raise CheckpointError(f"The activation {printable(name)} is not Identity, Sigmoid or Softmax.")


def _with_pooling(pooler: Pooler, path: Path) -> Pooler:
    settings = read_json(path)
    # Older versions wrote a flag for each mode, such as pooling_mode_cls_token.
    flags = (key for key, on in settings.items() if key.startswith("pooling_mode_") and on)
    old = [re.sub(r"^pooling_mode_|(?<!len)_tokens?$", "", flag) for flag in flags]
    given = settings.get("pooling_mode") or old or "mean"
    mode = "+".join(map(str, given)) if isinstance(given, list) else str(given)
    if mode not in _METHODS:
        raise CheckpointError(
            f"{path}: the pooling mode {printable(mode)} is not one of {', '.join(_METHODS)}."
        )
    pools_prompt = settings.get("include_prompt") is not False
    return replace(pooler, method=_METHODS[mode], pools_prompt=pools_prompt, activate=False)


def _dense(files: Files, module: Module) -> Dense:
    dense = _parse(path := _config_path(files, module), _Dense)
    if (name := dense.activation_function.rpartition(".")[2]) not in _ACTIVATIONS:
        raise CheckpointError(
            f"{path}: the activation {printable(name)} is not one of {', '.join(_ACTIVATIONS)}."
        )
    return Dense("linear", dense.out_features, dense.bias, _ACTIVATIONS[name], module.path)


def _config_path(files: Files, module: Module) -> Path:
    if path := files.first(f"{module.path}/config.json"):
        return path
    raise CheckpointError(
        f"{files.name} lacks {module.path}/config.json, which its modules.json names. Download or "
        "copy it again, with its subfolders."
    )


def _optional(files: Files, name: str, kind: type[T]) -> T:
    return _parse(path, kind) if (path := files.optional(name)) else kind()


def _parse(path: Path, kind: type[T]) -> T:
    settings: dict[str, Any] = read_json(path)
    try:
        return msgspec.convert(settings, kind)
    except ValueError as error:
        raise CheckpointError(f"{path}: {error}.") from error
