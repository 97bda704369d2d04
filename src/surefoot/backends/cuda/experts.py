"""A mixture of experts, routed on the device. No launch depends on what the router chose."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.backends.cuda import matmul
from surefoot.backends.cuda.device import Device, distance
from surefoot.backends.cuda.kernels import experts as kernels
from surefoot.backends.cuda.matrix import Matrix
from surefoot.backends.cuda.rowwise import launch_tiles, rounded
from surefoot.backends.ops import Experts


class _Bank(NamedTuple):
    """Matrices of one form, which one launch serves. Most mixtures have one bank per layer."""

    first: Matrix
    members: Tensor
    orders: Tensor | None  # [all experts, columns]


class Mixture:
    def __init__(self, device: Device, experts: Experts, dtype: torch.dtype) -> None:
        self._device = device
        self._experts = experts  # Also keeps alive the tensors that the banks point to.
        self._dtype = dtype
        self._gate_ups = _banks(device, experts.gate_ups)
        self._downs = _banks(device, experts.downs)

    def __call__(self, x: Tensor, logits: Tensor, residual: Tensor | None) -> Tensor:
        device, top_k, (rows, count) = self._device, self._experts.top_k, logits.shape
        chosen, shares = device.empty(rows * top_k, dtype=torch.int32), device.empty(rows * top_k)
        launch_tiles(
            *(device, kernels.route, logits.shape, logits, chosen, shares, top_k),
            whole_rows=True,
            RENORMALIZE=self._experts.renormalize,
        )
        queues = device.empty(count, rows + 1, dtype=torch.int32)
        device.launch(kernels.enqueue, [count], chosen, queues, top_k, rows, PAIRS=1024)

        def layer(x: Tensor, banks: list[_Bank], repeats: int, dtype: torch.dtype) -> Tensor:
            out = device.empty(len(chosen), banks[0].first.form.width, dtype=dtype)
            for first, members, orders in banks:
                if orders is None:
                    inputs = rounded(device, x, self._dtype)
                else:
                    inputs = rounded(
                        device, x, self._dtype, repeats=repeats, orders=orders, which=chosen
                    )
                routes = matmul.Routes(members, queues, repeats if orders is None else 1)
                matmul.grouped(device, inputs, first, routes, out)
            return out

        results = layer(layer(x, self._gate_ups, top_k, self._dtype), self._downs, 1, torch.float32)
        out = device.empty(rows, results.shape[1])
        launch_tiles(device, kernels.mix, out.shape, results, shares, residual, out, top_k)
        return out


def _banks(device: Device, matrices: Sequence[Matrix]) -> list[_Bank]:
    alike = defaultdict(list)
    for expert, matrix in enumerate(matrices):
        alike[matrix.form, matrix.bias is None, matrix.order is None].append(expert)

    banks = []
    for experts in alike.values():
        first, members = matrices[experts[0]], array("q")
        for expert in experts:
            own = matrices[expert]
            pairs = (first.packed, own.packed), (first.scales, own.scales), (first.bias, own.bias)
            members.extend([expert, *(distance(*pair) for pair in pairs)])
        orders = None
        if first.order is not None:
            own_orders = {expert: matrices[expert].order for expert in experts}
            rows = (own_orders.get(expert) for expert in range(len(matrices)))
            orders = torch.stack([first.order if row is None else row for row in rows])
        banks.append(_Bank(first, device.upload(members).view(-1, 4), orders))
    return banks
