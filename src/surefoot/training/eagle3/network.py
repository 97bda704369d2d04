"""An EAGLE-3 head in the form in which it is trained.

Fixed matrices whiten its inputs and its output, or else the target's few outlier dimensions would
dominate the gradients. `exported` folds those matrices into the weights.
"""

from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, silu

from surefoot.training.data.packing import PackedRows
from surefoot.training.target import Target

NORM_EPS = 1e-6
# So large that rope barely rotates most of a head's dimensions, which induction heads use.
ROPE_THETA = 1e12
MAX_VOCABULARY = 32000


def rms_normalize(x: Tensor) -> Tensor:
    return rms_norm(x, x.shape[-1:], eps=NORM_EPS)


class Network(nn.Module):
    embedding: Tensor
    output: Tensor
    vocabulary: Tensor
    frequencies: Tensor
    tap_whiteners: Tensor
    token_whitener: Tensor
    final_whitener: Tensor
    readout: Tensor
    skip: Tensor
    template_length: Tensor

    def __init__(self, target: Target) -> None:
        super().__init__()
        tokens, hidden = target.embedding.shape
        self.head_dim = 128 if hidden >= 512 else 32 if hidden >= 32 else 8
        # transformers wants the number of heads to divide the hidden size.
        self.heads = max(n for n in range(1, max(hidden // self.head_dim, 2) + 1) if not hidden % n)
        width, inner = self.heads * self.head_dim, 2 * hidden

        def matrix(outputs: int, inputs: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(outputs, inputs))

        self.fc = matrix(hidden, 3 * hidden)
        self.query, self.key, self.value = (matrix(width, 2 * hidden) for _ in range(3))
        self.out = matrix(hidden, width)
        self.gate, self.up = matrix(inner, hidden), matrix(inner, hidden)
        self.down = matrix(hidden, inner)
        self.guess = matrix(hidden, hidden)  # Predicts the target's next final state, whitened.

        self.register_buffer("embedding", target.embedding, persistent=False)
        self.register_buffer("output", target.output, persistent=False)
        self.logit_scale, self.logit_cap = target.logit_scale, target.logit_cap
        fixed = {
            "vocabulary": torch.zeros(min(tokens, MAX_VOCABULARY), dtype=torch.int64),
            "frequencies": torch.zeros(tokens),
            "tap_whiteners": torch.zeros(3, hidden, hidden),
            "token_whitener": torch.zeros(hidden, hidden),
            "final_whitener": torch.zeros(hidden, hidden),
            "readout": torch.zeros(tokens, hidden),  # The output layer, scaled and whitened.
            "skip": torch.zeros(hidden),  # How much of each feature the residual carries.
            "template_length": torch.tensor(0),  # Leading tokens that all samples share.
        }
        for name, tensor in fixed.items():
            self.register_buffer(name, tensor)

    def target_logits(self, finals: Tensor, tokens: Tensor | slice) -> Tensor:
        """What the head learns from. Its own logits have no cap, since its format has none."""
        logits, cap = linear(finals * self.logit_scale, self.output[tokens]), self.logit_cap
        return cap * torch.tanh(logits / cap) if cap else logits

    def whitened_taps(self, taps: Tensor) -> Tensor:
        return (taps.transpose(0, 1) @ self.tap_whiteners).transpose(0, 1).flatten(1)

    def whitened_tokens(self, tokens: Tensor) -> Tensor:
        return rms_normalize(self.embedding[tokens]) @ self.token_whitener

    def informative(self, rows: PackedRows) -> Tensor:
        """A mask of the rows to learn from: not a sample's last, nor in the shared prefix."""
        return (rows.following > 0) & (rows.answered | (rows.positions >= self.template_length))

    @torch.no_grad()
    def exported(self) -> dict[str, Tensor]:
        """The same function, as the tensors of the `speculators` layout."""

        def projection(weight: Tensor) -> Tensor:
            of_token, of_state = weight.chunk(2, dim=1)
            return torch.cat([of_token @ self.token_whitener.T, of_state / self.skip], dim=1)

        parts = zip(self.fc.chunk(3, dim=1), self.tap_whiteners, strict=True)
        ones = torch.ones_like(self.skip)
        weights = {
            # The format makes it optional, but `speculators` may then leave it uninitialized.
            "embed_tokens": self.embedding,
            "fc": torch.cat([part @ whitener.T for part, whitener in parts], dim=1),
            "layers.0.input_layernorm": ones,
            "layers.0.hidden_norm": self.skip,
            "layers.0.self_attn.q_proj": projection(self.query),
            "layers.0.self_attn.k_proj": projection(self.key),
            "layers.0.self_attn.v_proj": projection(self.value),
            "layers.0.self_attn.o_proj": self.out,
            "layers.0.post_attention_layernorm": ones,
            "layers.0.mlp.gate_proj": self.gate,
            "layers.0.mlp.up_proj": self.up,
            "layers.0.mlp.down_proj": self.down,
            "norm": ones,
            "lm_head": self.readout[self.vocabulary] @ self.guess,
        }
        return {f"{name}.weight": weight.detach() for name, weight in weights.items()}


class Unrolling:
    """Drafts from many rows at once, one token deeper with each `advance`, with teacher forcing.

    As at inference, a draft attends to the context up to its origin, and to its own earlier steps.
    """

    def __init__(self, network: Network, rows: PackedRows, origins: Tensor) -> None:
        self.origins = origins  # The rows that still draft, in rising order.
        self.depth = 0
        self._network, self._rows = network, rows
        self._tokens = network.whitened_tokens(rows.tokens)
        states = rms_normalize(linear(network.whitened_taps(rows.taps), network.fc))
        inputs = torch.cat([self._tokens.roll(-1, 0), states], dim=1)
        self._keys = _rotate(self._heads(inputs, network.key), rows.positions)
        self._values = self._heads(inputs, network.value)
        self._states = states[origins]
        self._drafts: list[tuple[Tensor, Tensor]] = []  # Each depth's keys and values.

    @property
    def reached(self) -> Tensor:
        """The rows whose final states the last `advance` predicted."""
        return self.origins + self.depth

    def keep(self, chosen: Tensor) -> None:
        """Drop all origins but those at these indices."""
        self.origins, self._states = self.origins[chosen], self._states[chosen]
        self._drafts = [(key[chosen], value[chosen]) for key, value in self._drafts]

    def advance(self) -> Tensor:
        """Predict the target's whitened final state for the next row of each draft."""
        network = self._network
        positions = self._rows.positions[self.origins] + self.depth
        inputs = torch.cat([self._tokens[self.reached + 1], self._states], dim=1)
        if self.depth:
            key = _rotate(self._heads(inputs, network.key), positions)
            self._drafts.append((key, self._heads(inputs, network.value)))
        attended = self._attend(_rotate(self._heads(inputs, network.query), positions))
        x = self._states * network.skip + linear(attended.flatten(1), network.out)
        y = rms_normalize(x)
        x = x + linear(silu(linear(y, network.gate)) * linear(y, network.up), network.down)
        self._states = rms_normalize(x)
        self.depth += 1
        return linear(self._states, network.guess)

    def _heads(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return torch.unflatten(linear(inputs, weight), 1, (self._network.heads, -1))

    def _attend(self, queries: Tensor) -> Tensor:
        rows, drafts = self._rows, len(self._drafts)
        queries = queries * queries.shape[-1] ** -0.5
        own_scores = [(queries * key).sum(-1, keepdim=True) for key, _ in self._drafts]
        own = torch.cat([queries[..., :0], *own_scores], dim=-1)

        edges = torch.tensor([0, *accumulate(rows.lengths)], device=queries.device)
        counts = torch.searchsorted(self.origins, edges).diff().tolist()
        results, own_weights = [], []
        for query, own_score, position, keys, values in zip(
            queries.split(counts),
            own.split(counts),
            rows.positions[self.origins].split(counts),
            self._keys.split(rows.lengths),
            self._values.split(rows.lengths),
            strict=True,
        ):
            scores = query.transpose(0, 1) @ keys.permute(1, 2, 0)
            future = torch.arange(len(keys), device=keys.device) > position[:, None]
            scores = torch.cat([scores.masked_fill(future, -1e30), own_score.transpose(0, 1)], -1)
            weights, own_weight = scores.softmax(-1).split([len(keys), drafts], dim=-1)
            results.append((weights @ values.transpose(0, 1)).transpose(0, 1))
            own_weights.append(own_weight.transpose(0, 1))

        result, weights = torch.cat(results), torch.cat(own_weights)
        for depth, (_, value) in enumerate(self._drafts):
            result = result + weights[..., depth, None] * value
        return result


def _rotate(x: Tensor, positions: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * ROPE_THETA ** -(torch.arange(half, device=x.device) / half)
    cos, sin = angles.cos(), angles.sin()
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
