"""Pooling: a model's final states become vectors or scores, and no token is drawn."""

from typing import Literal, NamedTuple

from msgspec import Struct

# As in vLLM. A task that starts with "token_" gives a row for each token.
Task = Literal["embed", "token_embed", "classify", "token_classify"]
Method = Literal["cls", "last", "mean", "mean_sqrt_len", "max", "all"]
# What is applied to a result last. "margin" is the sigmoid of the second logit minus the first.
Finish = Literal["normalize", "softmax", "sigmoid", "margin"]

# An encoder's input has this bit set in each token id of a pair's second text.
SECOND_SEGMENT = 1 << 30


class Dense(Struct, frozen=True):
    """A layer that follows the pooling."""

    module: str
    outputs: int
    bias: bool = True
    activation: Literal["tanh", "relu"] | None = None
    folder: str | None = None  # If its weights are in a file of their own, that file's folder.


class Pooler(Struct, frozen=True, kw_only=True):
    """What a pooling model computes, as its files and the options say."""

    kind: Literal["embed", "classify"]
    method: Method
    hidden_size: int
    dense: tuple[Dense, ...] = ()
    # In place of `dense`: the tokens whose logits are the result, as in Qwen3-Reranker.
    label_tokens: tuple[int, ...] = ()
    finish: Finish
    activate: bool = True  # Whether `finish` applies to a request that does not say.
    labels: tuple[str, ...] = ()
    step_token: int | None = None  # A process reward model scores only the rows of this token.

    encoder: bool = False  # Every token sees the whole text, so nothing is cached.
    max_tokens: int | None = None  # The longest input that it was trained for.
    lower_case: bool = False
    prompts: dict[str, str] = {}  # Prefixes for texts, by name.
    default_prompt: str | None = None  # One of those names.
    pools_prompt: bool = True  # Whether a prefix's own tokens are pooled.
    pair_template: str | None = (
        None  # Jinja, for a query and a document, if the tokenizer has none.
    )

    @property
    def width(self) -> int:
        return len(self.label_tokens) or (
            self.dense[-1].outputs if self.dense else self.hidden_size
        )


class Pooling(Struct, frozen=True):
    """What a sequence asks for: the states at the positions `[first, end)`, pooled."""

    method: Method
    first: int
    end: int
    second_segment: int | None = None  # The position at which a pair's second text starts.

    @property
    def vectors(self) -> int:
        return self.end - self.first if self.method == "all" else 1


class Pool(NamedTuple):
    """Asks a runner to pool some rows of its last pass. A prompt may take several passes.

    The answer after a sequence's last rows is its vectors, in float32. Other answers are only to be
    passed back, as `earlier`.
    """

    pooling: Pooling
    rows: range
    earlier: bytes
    is_last: bool
