"""Finds a network's parts, and checks that they give what transformers' own forward pass gives.

The check has the model's true sizes, but cheap stand-ins for its matrices. So it runs in float32
whatever the precision, and refuses a model before its weights are downloaded.
"""

import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.generic import ModelOutput

from surefoot.backends.ops import Activation, Attention, KVCache, Rows
from surefoot.backends.reference import ReferenceBackend
from surefoot.core.batch import Span
from surefoot.models.generic.attention import describe
from surefoot.models.generic.network import Halves, Unservable, spoil, text_modules
from surefoot.models.generic.stages import only, tapping
from surefoot.models.generic.substitutes import Parts, Substitutes, connect, connect_experts
from surefoot.models.stage import Stage

_TOKENS = 11
_TOLERANCE = 1e-4  # Of a module's error, relative to its result,
_WHOLE_TOLERANCE = 0.02  # and of the whole network's.
_OWN_POSITIONS = "it takes positions from the length of its input, not from position_ids"


@dataclass
class Findings:
    network: Any
    halves: Halves = field(init=False)
    attentions: list[Attention] = field(default_factory=list)
    matrices: dict[Tensor, bool] = field(default_factory=dict)  # Whether each is transposed.
    experts: dict[Any, Activation] = field(default_factory=dict)  # By their modules.
    # For each matrix that was used: whether it always multiplied one row for each token.
    by_token: dict[Tensor, bool] = field(default_factory=dict)
    tuples: dict[nn.Module, int] = field(default_factory=dict)  # The lengths of modules' results.
    hidden_size: int = 0
    vocab_size: int = 0
    same_bits: bool = False  # Whether rows had the same bits alone as together.

    def replaced(self) -> list[Tensor]:
        """The weights that the backend is to hold."""
        experts = [weight for module in self.experts for weight in module.parameters()]
        return [*self.matrices, *experts, self.network.get_input_embeddings().weight]


def examine(network: Any, context: int) -> Findings:
    """Leaves the network connected to `Substitutes`, and its matrices filled with NaN."""
    found = Findings(network)
    _find_parts(found)
    probe = _Probe(found, context)
    _compare(probe, found)

    count = len(probe.tokens)
    far = context - count
    try:
        together = probe.rows(0, count, far)
    except IndexError:
        raise Unservable(f"it has fewer than {context} positions. Lower --max-model-len") from None
    if not torch.equal(together, probe.rows(0, count, far, counting_from=far)):
        raise Unservable(_OWN_POSITIONS)
    apart = torch.cat([probe.rows(0, 1, far), probe.rows(1, count, far)])
    if not (together - apart).norm() <= _WHOLE_TOLERANCE * together.norm():
        raise Unservable("a token's result depends on the other requests of its batch")
    found.same_bits = torch.equal(together, apart)
    return found


def last_dependent_layer(found: Findings, layers: Sequence[nn.Module], context: int) -> int:
    """The last that needs more of the layers before it than their result. Zero if none does."""
    probe = _Probe(found, context)
    count = len(probe.tokens)
    with tapping(layers) as expected:
        probe.rows(0, count)
    probe.embedded.zero_()  # As in a later stage.
    for layer in reversed(range(1, len(layers))):
        stage = Stage(layer, layer + 1 if layer + 1 < len(layers) else None)
        probe.first_attention = layer
        try:
            with tapping(layers) as ours, only(stage, layers, found.tuples, expected[layer]):
                probe.rows(0, count)
        except Exception:  # It looks for something that an earlier layer should have left.
            return layer
        fits = expected[layer].shape == (count, 1, found.hidden_size)
        if not (fits and torch.equal(ours[layer + 1], expected[layer + 1])):
            return layer
    return 0


def _find_parts(found: Findings) -> None:
    """Those that their modules show. Routers' matrices are found later, by their use."""
    for path, module in text_modules(found.network):
        own = [each.squeeze() for each in module.parameters(recurse=False)]
        if isinstance(module, nn.Linear):
            found.matrices[module.weight] = False
        elif hasattr(module, "_apply_gate"):  # It follows transformers' experts interface.
            found.experts[module] = _experts_activation(module)
            connect_experts(module)
        elif not isinstance(module, nn.Conv2d | nn.Conv3d) and any(each.ndim > 2 for each in own):
            raise Unservable(f"{path} has stacked matrices outside transformers' experts interface")


def _experts_activation(module: Any) -> Activation:
    """Ours that gives the same values, small and large, since some models clamp them."""
    gated, width = module.has_gate, module.down_proj.shape[1 if module.is_transposed else 2]
    x = torch.randn(6, (1 + gated) * width, generator=torch.Generator().manual_seed(0))
    x *= torch.logspace(-1, 4, 6)[:, None]
    theirs = (module._apply_gate if gated else module.act_fn)(x.clone())
    ops, identity = ReferenceBackend("float32"), torch.eye(1 + gated)
    units = torch.stack(x.split(width, dim=1), -1).flatten(0, 1)  # Each with its gate.
    names: tuple[Activation, ...] = get_args(Activation)
    for name in names if len(list(module.parameters())) == 2 else ():
        ours = ops.linear(units, ops.matrix(identity, activation=name, gated=gated))
        if torch.allclose(ours.view_as(theirs), theirs, rtol=1e-4, atol=1e-5):
            return name
    raise Unservable(
        f"its experts ({type(module).__name__}) have biases, norms or an activation that ours lack"
    )


def _compare(probe: "_Probe", found: Findings) -> None:
    """Module by module: a whole text on transformers' own attention, against rows on ours."""
    network, count = found.network, len(probe.tokens)
    expected: dict[str, deque[Tensor]] = defaultdict(deque)

    def record(path: str, module: nn.Module, result: Any) -> None:
        if isinstance(result, tuple):
            found.tuples[module] = len(result)
        if (states := _states(result, 1, count)) is not None:
            expected[path].append(states.transpose(0, 1).clone())
            if path and isinstance(module, PreTrainedModel):  # The outermost returns last.
                found.halves = Halves(network, module, type(result))
                found.hidden_size = states.shape[-1]

    def compare(path: str, module: nn.Module, result: Any) -> None:
        if expected[path] and (ours := _states(result, count, 1)) is not None:
            theirs = expected[path].popleft()
            if not (ours - theirs).norm() <= _TOLERANCE * theirs.norm():
                raise Unservable(
                    f"{path or 'its output layer'} ({type(module).__name__}) gives other results "
                    "token by token than over a whole text: it mixes tokens outside the attention "
                    "interface, counts positions in its own way, or reads a matrix directly"
                )
            ours.copy_(theirs)  # So that rounding errors do not add up from layer to layer.

    with _watching(network, record):
        found.vocab_size = probe.whole_text().shape[-1]
    if not hasattr(found, "halves"):
        raise Unservable("it has no decoder apart from its output layer")
    if "position_ids" not in inspect.signature(found.halves.body.forward).parameters:
        raise Unservable(_OWN_POSITIONS)
    connect(network)
    for weight in found.replaced():
        spoil(weight, probe.parts.ops.device)
    with _watching(network, compare):
        logits = probe.rows(0, count)
    if not found.attentions:
        raise Unservable("none of its layers goes through transformers' attention interface")
    if logits.shape != (count, 1, found.vocab_size) or expected[""]:
        raise Unservable("it does not give one row of logits for each token")


def _states(result: Any, *shape: int) -> Tensor | None:
    """The activations that a module returns, if they have this batch size and length."""
    first = result[0] if isinstance(result, tuple | ModelOutput) and result else result
    is_states = isinstance(first, Tensor) and first.is_floating_point() and first.ndim > 2
    return first if is_states and first.shape[:2] == shape else None


@contextmanager
def _watching(network: Any, watch: Callable[[str, nn.Module, Any], None]) -> Iterator[None]:
    """Linear layers are left out, so that a fault is put down to the module around them."""

    def hook(path: str, module: nn.Module, args: Any, result: Any) -> None:
        watch(path, module, result)

    with ExitStack() as hooks:
        for path, module in text_modules(network):
            if not isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_hook(partial(hook, path)))
        yield


class _Probe:
    """Runs a short text through the network."""

    def __init__(self, found: Findings, context: int) -> None:
        self.found, self.context = found, context
        self.parameters = set(found.network.parameters())
        self.parts = Parts(ReferenceBackend("float32"), found.network.get_input_embeddings().weight)
        self.caches: dict[int, KVCache] = {}
        self.first_attention = 0  # Of those that run.
        (vocabulary, width), generator = self.parts.table.shape, torch.Generator().manual_seed(0)
        self.tokens = torch.randint(vocabulary, (min(_TOKENS, context),), generator=generator)
        self.embedded = torch.randn(len(self.tokens), width, generator=generator)

    def whole_text(self) -> Tensor:
        with _StandIns(self, slice(None)):
            logits: Tensor = self.found.network(input_ids=self.tokens[None], use_cache=False).logits
        return logits

    def rows(self, start: int, end: int, offset: int = 0, counting_from: int = 0) -> Tensor:
        """The logits of some tokens. The network is told that the text starts at `offset`."""
        tokens, positions = self.tokens[start:end, None], torch.arange(start, end)[:, None] + offset

        def forward(rows: Rows) -> Tensor:
            with _StandIns(self, slice(start, end), rows, counting_from):
                states = self.found.halves.states(tokens, positions)
            with _StandIns(self, slice(0)):
                return self.found.halves.logits(states)

        return self.parts.ops.compile(forward, end, True)([Span([0], start, [0] * (end - start))])


class _StandIns(Substitutes):
    """Notes each part that the network calls for."""

    def __init__(
        self, probe: _Probe, span: slice, rows: Rows = None, counting_from: int = 0
    ) -> None:
        super().__init__(probe.parts, probe.embedded[span].clone(), rows)
        self._probe, self._tokens, self._counting_from = probe, probe.tokens[span], counting_from
        self._calls = probe.first_attention

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        # Code that numbers its input's tokens makes a range of one.
        if func is torch.arange and len(result) == 1 and self._counting_from:
            return result + self._counting_from
        return result

    def multiply(self, x: Tensor, weight: Tensor, transposed: bool) -> Tensor | None:
        if weight not in self._probe.parameters or weight.ndim != 2:
            return None
        matrices = self._probe.found.matrices
        matrices[weight] = transposed
        by_token = self._probe.found.by_token
        by_token[weight] = by_token.get(weight, True) and len(x) == len(self._tokens)
        return _mixed(x, weight.shape[transposed], seed=list(map(id, matrices)).index(id(weight)))

    def embedding(self, ids: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if weight is self.parts.table and not torch.equal(ids.flatten(), self._tokens):
            raise Unservable("it looks up other tokens than those of its input")
        return super().embedding(ids, weight, *args, **kwargs)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
    ) -> tuple[Tensor, None]:
        layers, caches = self._probe.found.attentions, self._probe.caches
        if self._calls == len(layers):
            layers.append(describe(query, key, value, attention_mask, options, self._probe.context))
        layer = layers[self._calls]
        if self._calls not in caches:
            caches[self._calls] = self.ops.kv_cache(1, layer.kv_heads, layer.head_dim)
        self.layers = iter([(layer, caches[self._calls])])
        self._calls += 1
        return super().attention(query, key, value, attention_mask, **options)

    def experts(
        self, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        ids = top_k_index.sort().values
        if ids.max() >= len(module.down_proj) or not ids.diff().all():
            raise Unservable("its router chooses experts that do not exist, or one of them twice")
        return hidden_states.flip(-1) * top_k_weights.sum(1, keepdim=True)


def _mixed(x: Tensor, outputs: int, seed: int) -> Tensor:
    """A sparse random matrix: each output is the difference of two inputs."""
    picks = torch.randint(x.shape[1], (2, outputs), generator=torch.Generator().manual_seed(seed))
    return (x[:, picks[0]] - x[:, picks[1]]) * 0.7
