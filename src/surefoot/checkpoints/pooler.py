"""Finds out whether a model generates, embeds or classifies, and how it pools."""

import re
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal

from msgspec.structs import replace
from tokenizers import Tokenizer

from surefoot.checkpoints.files import read_json
from surefoot.checkpoints.sentence_transformers import read_modules, with_activation, with_modules
from surefoot.core.config import EngineConfig
from surefoot.core.errors import CheckpointError, ConfigError
from surefoot.core.pooling import Dense, Finish, Pooler

if TYPE_CHECKING:
    from surefoot.checkpoints.checkpoint import Checkpoint

ENCODER_TYPES = ("bert", "roberta", "xlm-roberta", "camembert", "mpnet")

_CLASSIFIER = re.compile(r"For(Sequence|Token)Classification$|For(Process)?RewardModel$")
_GENERATOR = re.compile(r"For[A-Z]|LMHead")  # Any other name is a bare model's, with no head.
_QWEN_STEP_TOKEN = 151651  # <extra_0>
# The prompt that Qwen3-Reranker was trained on. Its first revisions hold a plain chat template.
_QWEN3_RERANKER = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ instruction or 'Given a web search query, retrieve relevant "
    "passages that answer the query' }}\n<Query>: {{ messages[-2].content }}\n"
    "<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


def read_pooler(checkpoint: "Checkpoint", config: EngineConfig) -> Pooler | None:
    """None if the model is to generate."""
    settings, name = checkpoint.text_config, next(iter(checkpoint.architectures), "")
    encoder = settings.get("model_type") in ENCODER_TYPES and not settings.get("is_decoder")
    classifier = _CLASSIFIER.search(name)
    if config.runner == "generate" or (config.runner, config.convert) == ("auto", "none"):
        if not (encoder or classifier):
            return None
        if config.runner == "generate":
            raise ConfigError(f"{checkpoint.name} cannot generate. Leave out --runner and --task.")

    modules = read_modules(checkpoint.files)
    names = {module.name for module in modules}
    # Nothing but its name tells the first revisions of Qwen3-Reranker from a chat model.
    is_named = re.search(r"qwen3-(vl-)?reranker", PurePath(checkpoint.name.lower()).name)
    words = checkpoint.config.get("classifier_from_token")
    is_bare = name.endswith("Model") and not _GENERATOR.search(name)
    if classifier or words or is_named or "LogitScore" in names:
        kind: Literal["embed", "classify"] = "classify"
    elif encoder or is_bare or "Pooling" in names or checkpoint.pooling_method:
        kind = "embed"
    elif config.runner == "auto" and config.convert == "auto":
        return None
    else:
        kind = "embed"
    if config.convert == "embed" or config.convert == "classify":
        kind = config.convert

    _refuse_bidirectional_decoder(checkpoint)
    if kind == "embed":
        _refuse_guesses(checkpoint, config, encoder)
    pooler = Pooler(
        kind=kind,
        method=checkpoint.pooling_method or ("cls" if encoder else "last"),
        hidden_size=_count(checkpoint, "n_embd" if "n_embd" in settings else "hidden_size", 768),
        finish="normalize",
        encoder=encoder,
        max_tokens=_tokenizer_limit(checkpoint) if encoder else None,
    )
    if kind == "classify":
        pooler = _as_classifier(pooler, checkpoint, name if classifier and not words else None)
    if modules and ("Pooling" in names) == (kind == "embed"):
        pooler = with_modules(pooler, checkpoint.files, modules)
    if kind == "classify" and not pooler.dense:
        pooler = _with_label_tokens(pooler, checkpoint, words or ["no", "yes"])
    elif is_named:  # It has been converted to a classifier.
        pooler = replace(pooler, pair_template=_QWEN3_RERANKER)
    return _with_options(pooler, config)


def _as_classifier(pooler: Pooler, checkpoint: "Checkpoint", architecture: str | None) -> Pooler:
    """Without an architecture, it has no layer of its own for its labels."""
    settings, pooler = checkpoint.config, replace(pooler, finish="sigmoid")
    if architecture:
        named, is_outcome = settings.get("id2label"), architecture.endswith("ForRewardModel")
        named = named if isinstance(named, dict) else {}
        count = 1 if is_outcome else len(named) or _count(checkpoint, "num_labels", 2)
        problem = settings.get("problem_type")
        independent = count == 1 or problem == "multi_label_classification"
        pooler = replace(
            pooler,
            method=pooler.method if architecture.endswith("SequenceClassification") else "all",
            dense=_layers(architecture, settings.get("model_type"), pooler, count),
            finish="sigmoid" if independent else "softmax",
            activate=problem != "regression" and not is_outcome,
            labels=tuple(str(named.get(str(i), f"LABEL_{i}")) for i in range(count)),
            step_token=_QWEN_STEP_TOKEN if architecture.endswith("ProcessRewardModel") else None,
        )
    nested = settings.get("sentence_transformers")
    named = nested.get("activation_fn") if isinstance(nested, dict) else None
    return with_activation(pooler, named or settings.get("sbert_ce_default_activation_function"))


def _layers(architecture: str, model_type: Any, pooler: Pooler, labels: int) -> tuple[Dense, ...]:
    hidden = pooler.hidden_size
    if architecture.endswith("RewardModel"):
        return Dense("score.0", hidden, activation="relu"), Dense("score.2", labels)
    if architecture.endswith("TokenClassification"):
        return (Dense("classifier" if pooler.encoder else "score", labels),)
    if not pooler.encoder:
        return (Dense("score", labels, bias=False),)
    if model_type == "bert":
        return Dense("bert.pooler.dense", hidden, activation="tanh"), Dense("classifier", labels)
    first = Dense("classifier.dense", hidden, activation="tanh")
    return first, Dense("classifier.out_proj", labels)


def _with_label_tokens(pooler: Pooler, checkpoint: "Checkpoint", words: Any) -> Pooler:
    """A generator classifies by the logits of its next token. Of two, the second is "true"."""
    if pooler.encoder:
        raise ConfigError(f"{checkpoint.name} has no classifier, so it can only embed.")
    tokens = pooler.label_tokens or _token_ids(checkpoint, words)
    is_pair = len(tokens) == 2 and checkpoint.config.get("method") != "no_post_processing"
    finish: Finish = "margin" if is_pair else "sigmoid" if len(tokens) == 1 else "softmax"
    is_qwen3 = is_pair and str(checkpoint.config.get("model_type")).startswith("qwen3")
    return replace(
        pooler,
        label_tokens=tokens,
        finish=finish,
        labels=tuple(map(str, words[-1:] if is_pair or pooler.label_tokens else words)),
        pair_template=_QWEN3_RERANKER if is_qwen3 else None,
    )


def _token_ids(checkpoint: "Checkpoint", words: Any) -> tuple[int, ...]:
    try:
        tokenizer = Tokenizer.from_file(str(checkpoint.tokenizer_folder() / "tokenizer.json"))
    except Exception as error:  # `tokenizers` raises nothing more specific.
        raise CheckpointError(f"{checkpoint.name} needs a tokenizer.json: {error}") from error
    ids = [tokenizer.token_to_id(str(word)) for word in words] if isinstance(words, list) else []
    if not ids or None in ids:
        raise ConfigError(
            f"{checkpoint.name} has no classifier, so its labels must be tokens, which {words!r} "
            """are not. Name them with --hf-overrides '{"classifier_from_token": [NO, YES]}'."""
        )
    return tuple(id for id in ids if id is not None)


def _with_options(pooler: Pooler, config: EngineConfig) -> Pooler:
    if config.speculation and (config.speculative_model or config.mtp or config.self_draft):
        raise ConfigError("A pooling model draws no tokens, so it takes no drafter.")
    given = {
        "method": config.pooling_type,
        "activate": config.use_activation,
        "step_token": config.step_tag_id,
    }
    return replace(pooler, **{name: value for name, value in given.items() if value is not None})


def _refuse_bidirectional_decoder(checkpoint: "Checkpoint") -> None:
    settings = checkpoint.text_config
    both_ways = settings.get("use_bidirectional_attention") in (True, "all")
    if both_ways or settings.get("is_causal") is False:
        raise CheckpointError(
            f"{checkpoint.config_path} describes a decoder that attends both ways, which is not "
            f"supported. These encoders are: {', '.join(ENCODER_TYPES)}."
        )


def _refuse_guesses(checkpoint: "Checkpoint", config: EngineConfig, encoder: bool) -> None:
    """A wrong guess would give vectors that look right."""
    if "modules.json" in checkpoint.files.unconfirmed and not config.pooling_type:
        raise CheckpointError(
            f"The hub cannot be asked whether {checkpoint.name} has a modules.json, which says how "
            "it pools. Start it once while the hub can be reached, or give --pooling-type."
        )
    own_code = checkpoint.config.get("auto_map")
    has_own_code = isinstance(own_code, dict) and "AutoModel" in own_code
    if has_own_code and not encoder and "is_causal" not in checkpoint.text_config:
        raise CheckpointError(
            f"{checkpoint.name} has code of its own, which is never run, and which may attend both "
            """ways. If it does not, add --hf-overrides '{"is_causal": true}'."""
        )


def _tokenizer_limit(checkpoint: "Checkpoint") -> int | None:
    """Newer versions of sentence-transformers keep their `max_seq_length` only here."""
    path = checkpoint.files.optional("tokenizer_config.json")
    limit = read_json(path).get("model_max_length") if path else None
    return limit if isinstance(limit, int) and 1 < limit < 2**31 else None


def _count(checkpoint: "Checkpoint", key: str, default: int) -> int:
    value = checkpoint.text_config.get(key, checkpoint.config.get(key, default))
    if type(value) is not int or not 0 < value <= 2**22:
        raise CheckpointError(f"{checkpoint.config_path}: {key} cannot be {value!r}.")
    return value
