"""A mixture of experts, routed on the device. No launch depends on what the router chose."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.backends.cuda import matmul
from surefoot.backends.cuda.device import Device, pointer_offset
from surefoot.backends.cuda.kernels import experts as kernels
from surefoot.backends.cuda.matrix import Matrix
from surefoot.backends.cuda.rowwise import launch_tiles, rounded
from surefoot.backends.ops import Experts


class _ExpertGroup(NamedTuple):
    """Matrices of one layout, which one launch serves. Usually all experts are one group."""

    first: Matrix
    expert_table: Tensor
    orders: Tensor | None  # [all experts, columns]


class FusedExperts:
    def __init__(self, device: Device, experts: Experts, dtype: torch.dtype) -> None:
        self._device = device
        self._experts = experts  # Also keeps alive the tensors that the groups point to.
        self._dtype = dtype
        self._gate_ups = _group_by_layout(device, experts.gate_ups)
        self._downs = _group_by_layout(device, experts.downs)

    def __call__(self, x: Tensor, logits: Tensor, residual: Tensor | None) -> Tensor:
        device, top_k, (rows, count) = self._device, self._experts.top_k, logits.shape
        expert_ids, weights = (
            device.empty(rows * top_k, dtype=torch.int32),
            device.empty(rows * top_k),
        )
        launch_tiles(
            *(device, kernels.route, logits.shape, logits, expert_ids, weights, top_k),
            whole_rows=True,
            RENORMALIZE=self._experts.renormalize,
        )
        expert_rows = device.empty(count, rows + 1, dtype=torch.int32)
        device.launch(
            kernels.group_by_expert, [count], expert_ids, expert_rows, top_k, rows, PAIRS=1024
        )

        def layer(
            x: Tensor, groups: list[_ExpertGroup], repeats: int, dtype: torch.dtype
        ) -> Tensor:
            out = device.empty(len(expert_ids), groups[0].first.layout.width, dtype=dtype)
            for first, expert_table, orders in groups:
                if orders is None:
                    inputs = rounded(device, x, self._dtype)
                else:
                    inputs = rounded(
                        device, x, self._dtype, repeats=repeats, orders=orders, which=expert_ids
                    )
                routing = matmul.Routing(
                    expert_table, expert_rows, repeats if orders is None else 1
                )
                matmul.grouped(device, inputs, first, routing, out)
            return out

        results = layer(layer(x, self._gate_ups, top_k, self._dtype), self._downs, 1, torch.float32)
        out = device.empty(rows, results.shape[1])
        launch_tiles(device, kernels.combine, out.shape, results, weights, residual, out, top_k)
        return out


def _group_by_layout(device: Device, matrices: Sequence[Matrix]) -> list[_ExpertGroup]:
    alike = defaultdict(list)
    for expert, matrix in enumerate(matrices):
        alike[matrix.layout, matrix.bias is None, matrix.order is None].append(expert)

    groups = []
    for experts in alike.values():
        first, expert_table = matrices[experts[0]], array("q")
        for expert in experts:
            own = matrices[expert]
            pairs = (first.packed, own.packed), (first.scales, own.scales), (first.bias, own.bias)
            expert_table.extend([expert, *(pointer_offset(*pair) for pair in pairs)])
        orders = None
        if first.order is not None:
            own_orders = {expert: matrices[expert].order for expert in experts}
            rows = (own_orders.get(expert) for expert in range(len(matrices)))
            orders = torch.stack([first.order if row is None else row for row in rows])
        groups.append(_ExpertGroup(first, device.upload(expert_table).view(-1, 4), orders))
    return groups
