"""Shampoo on the smaller side of each matrix.

Like Muon, it evens out the directions of an update, and so needs far fewer steps than Adam. But its
preconditioner lasts for many steps, while Muon's iterations would cost a CPU as much as the batch.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

_MOMENTUM = 0.9
_MOMENT_DECAY = 0.9
_MEASURE_EVERY = 3  # Steps between updates of the gradients' second moments.
_REFRESH_EVERY = 24  # Steps between updates of the preconditioner.
_DAMPING = 0.01
_WEIGHT_DECAY = 0.1


class Shampoo(torch.optim.Optimizer):
    def __init__(self, rates: Mapping[Tensor, float]) -> None:
        """`rates` gives each matrix's learning rate: the RMS distance that a step moves a row."""
        super().__init__([{"params": matrix} for matrix in rates], {})
        self._rates = rates

    @torch.no_grad()
    def update(self, share: float) -> None:
        """Take a step with the learning rates scaled by `share`, and clear the gradients."""
        for matrix, full_rate in self._rates.items():
            weight, gradient, rate = matrix, matrix.grad, share * full_rate
            assert gradient is not None
            if weight.shape[0] > weight.shape[1]:
                weight, gradient = weight.T, gradient.T
            direction = self._direction(self.state[matrix], gradient)
            length = direction.norm().clamp(min=1e-20) / len(matrix) ** 0.5
            weight.mul_(1 - rate * _WEIGHT_DECAY).addcdiv_(direction, length, value=-rate)
        self.zero_grad()

    def _direction(self, state: dict[str, Tensor], gradient: Tensor) -> Tensor:
        if not state:
            state["step"] = torch.tensor(0)
            state["momentum"] = torch.zeros_like(gradient)
            state["moments"] = gradient.new_zeros(len(gradient), len(gradient))
        step = int(state["step"])
        state["step"] += 1
        # The gradients change fastest at first.
        refresh = step % _REFRESH_EVERY == 0 or step in (1, 3, 6, 12)
        if refresh or step % _MEASURE_EVERY == 0:
            state["moments"].addmm_(gradient, gradient.T, beta=_MOMENT_DECAY)
        if refresh:
            variances, axes = torch.linalg.eigh(state["moments"])
            variances = variances.clamp(min=0) / variances.mean().clamp(min=1e-30)
            state["preconditioner"] = (axes * (variances + _DAMPING).rsqrt()) @ axes.T
        momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        return state["preconditioner"] @ gradient.lerp(momentum, _MOMENTUM)
