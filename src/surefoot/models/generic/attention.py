"""Describes a layer's attention from the arguments of transformers' attention interface."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from surefoot.backends.ops import Attention
from surefoot.models.generic.network import Unservable

# They say nothing that the mask and the shapes do not. `s_aux` holds the sinks.
_UNDERSTOOD = {"scaling", "s_aux", "sliding_window", "is_causal", "position_ids", "cache_position"}
_OWN_MASK = "it computes its own attention mask, as for ALiBi, another bias or sparse attention"


class _UsedAsTensor(Unservable, AttributeError):
    pass


class Mask:
    """Takes the place of a mask's tensor, and keeps the rule that it would be made from."""

    def __init__(self, mask_function: Callable[..., Tensor], **sizes: Any) -> None:
        self._rule = mask_function

    def __getattr__(self, name: str) -> NoReturn:
        raise _UsedAsTensor(_OWN_MASK)

    def __getitem__(self, other: object) -> NoReturn:
        raise Unservable(_OWN_MASK)

    __add__ = __radd__ = __getitem__

    def window(self, context: int) -> int | None:
        """Refuses any rule but that a row sees itself and all, or a fixed number, before it."""
        keys, zero = torch.arange(context), torch.tensor(0)
        try:
            window = int(self._rule(zero, zero, keys[-1], keys).expand(context).sum())
        except IndexError:
            raise Unservable("its attention mask depends on the tokens of the input") from None
        for query in keys[[0, context // 3, context // 2, min(window, context - 1), -2, -1]]:
            seen = self._rule(zero, zero, query, keys).expand(context)
            if seen[query + 1 :].any():
                raise Unservable("its tokens attend to later ones")
            if not torch.equal(seen, (keys <= query) & (keys > query - window)):
                raise Unservable(
                    "its attention mask is neither causal nor a sliding window. If it attends in "
                    "chunks, set --max-model-len to the size of one"
                )
        return window if window < context else None


def describe(
    query: Tensor, key: Tensor, value: Tensor, mask: object, options: dict[str, Any], context: int
) -> Attention:
    """The tensors are `[rows, heads, 1, head_dim]`, and already normed and rotated."""
    if not isinstance(mask, Mask):
        raise Unservable(_OWN_MASK)
    if options.get("softcap"):
        raise Unservable("it caps its attention scores softly, which our attention cannot")
    for name, option in options.items():
        if name not in _UNDERSTOOD and (isinstance(option, Tensor) or option):
            raise Unservable(f"its attention takes `{name}`, which ours lacks")
    if key.shape[2] != 1 or key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
        raise Unservable("its attention does not have one key and value for each token and head")
    return Attention(
        heads=query.shape[1],
        kv_heads=key.shape[1],
        head_dim=max(query.shape[-1], value.shape[-1]),
        scale=float(options.get("scaling") or query.shape[-1] ** -0.5),
        window=mask.window(context),
    )
