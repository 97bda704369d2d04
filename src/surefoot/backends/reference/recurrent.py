"""The recurrent ops, one row at a time. A state is rounded to float32 after each row."""

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.backends.ops import Convolution, LinearAttention, Recurrent
from surefoot.core.batch import ZERO_STATE, Batch, Replay


class States:
    """The `RecurrentCache` of one op."""

    def __init__(self, layer: Recurrent) -> None:
        self.layer = layer
        self._states = {ZERO_STATE: torch.zeros(layer.state_floats)}
        self._draft_inputs: dict[int, Tensor] = {}  # By scratch slot.

    def run(self, inputs: Tensor, batch: Batch) -> Tensor:
        rows, results = iter(inputs), []
        for span in batch:
            state = self._states[span.state]
            for count in range(1, len(span.tokens) + 1):
                state, result = self._step(state, next(rows))
                results.append(result)
                self._states |= {slot: state for after, slot in span.saves if after == count}
            for branch in span.branches:
                self._draft_inputs[branch.slots[-1]] = next(rows).clone()
                own = state
                for slot in branch.slots:
                    own, result = self._step(own, self._draft_inputs[slot])
                results.append(result)
        return torch.stack(results)

    def replay(self, replay: Replay) -> None:
        for slot in replay.slots:
            state = self._states[replay.state]
            self._states[replay.state], _ = self._step(state, self._draft_inputs[slot])

    def _step(self, state: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self.layer, Convolution):
            state, result = _convolve(self.layer, state.double(), row.double())
        else:
            state, result = _attend(self.layer, state.double(), row.double())
        return state.float().flatten(), result.flatten()


def _convolve(layer: Convolution, state: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
    inputs = torch.cat([state, row]).view(layer.weight.shape)
    result = (inputs * layer.weight).sum(0)
    return inputs[1:], result if layer.bias is None else result + layer.bias


def _attend(layer: LinearAttention, state: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
    heads, keys = layer.heads, layer.key_heads * layer.key_dim
    q, k, v, gates = row.tensor_split([keys, 2 * keys, 2 * keys + heads * layer.value_dim])
    q, k = (
        each.view(layer.key_heads, 1, -1).repeat_interleave(heads // layer.key_heads, dim=0)
        for each in (q, k)
    )
    v, gates = v.view(heads, 1, -1), gates.view(-1, heads, 1, 1)
    dt = functional.softplus(gates[0] + layer.dt_bias.view(-1, 1, 1)).clamp(*layer.dt_limits)
    state = state.view(heads, layer.key_dim, -1) * (layer.a.view(-1, 1, 1) * dt).exp()
    if layer.rule == "mamba2":
        assert layer.d is not None
        state = state + k.mT * dt * v
        return state, q @ state + layer.d.view(-1, 1, 1) * v
    q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    state = state + k.mT * gates[1].sigmoid() * (v - k @ state)
    return state, q @ state / layer.key_dim**0.5
