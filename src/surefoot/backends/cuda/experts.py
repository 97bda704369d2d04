"""A mixture of experts, routed on the device. No launch depends on what the router chose."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from surefoot.backends.cuda import matmul
from surefoot.backends.cuda.adapters import Adapters, Pairs
from surefoot.backends.cuda.device import Device, pointer_offset
from surefoot.backends.cuda.kernels import experts as kernels
from surefoot.backends.cuda.matrix import Matrix
from surefoot.backends.cuda.rowwise import launch_tiles, rounded
from surefoot.backends.ops import Experts, Join, Routing


class _ExpertGroup(NamedTuple):
    """Matrices of one layout, which one launch serves. Usually all experts are one group."""

    first: Matrix
    expert_table: Tensor
    orders: Tensor | None  # [all experts, columns]


def route(device: Device, logits: Tensor, routing: Routing) -> Tensor:
    rows, count = logits.shape
    groups = routing.groups if routing.top_groups < routing.groups else 1
    routes, columns = device.empty(rows, 2 * routing.top_k), next_power_of_2(count // groups)
    launch_tiles(
        *(device, kernels.route, (rows, groups * columns), logits, routing.bias),
        *(routing.expert_scales, routes, routing.top_k, routing.top_groups, float(routing.scale)),
        whole_rows=True,
        SOFTMAX=routing.scoring == "softmax",
        RENORMALIZE=routing.renormalize,
        GROUPS=groups,
        GROUP_SIZE=count // groups,
        GROUP_COLUMNS=columns,
    )
    return routes


class FusedExperts:
    def __init__(self, device: Device, experts: Experts, dtype: torch.dtype) -> None:
        self._device = device
        self._experts = experts  # Also keeps alive the tensors that the groups point to.
        self._dtype = dtype
        self._ups = _group_by_layout(device, experts.ups)
        self._downs = _group_by_layout(device, experts.downs)

    def __call__(
        self,
        x: Tensor,
        routes: Tensor,
        residual: Tensor | None,
        adapters: Adapters,
        join: Join | None,
    ) -> Tensor:
        device, count = self._device, len(self._experts.ups)
        rows, top_k = len(routes), routes.shape[1] // 2
        expert_ids = device.empty(rows * top_k, dtype=torch.int32)
        expert_rows = device.empty(count, rows + 1, dtype=torch.int32)
        arguments = routes, expert_ids, expert_rows, top_k, rows
        device.launch(kernels.group_by_expert, [count], *arguments, PAIRS=1024)

        def layer(
            x: Tensor,
            matrices: Sequence[Matrix],
            groups: list[_ExpertGroup],
            repeats: int,
            dtype: torch.dtype,
        ) -> Tensor:
            out = device.empty(len(expert_ids), groups[0].first.layout.width, dtype=dtype)
            addend = None
            if adapters.add_to(matrices[0]):
                pairs = Pairs(matrices, top_k, expert_ids, repeats)
                addend = adapters.addend(rounded(device, x, self._dtype), matrices[0], pairs)
            for first, expert_table, orders in groups:
                if orders is None:
                    inputs = rounded(device, x, self._dtype)
                else:
                    inputs = rounded(
                        device, x, self._dtype, repeats=repeats, orders=orders, which=expert_ids
                    )
                queues = matmul.Queues(expert_table, expert_rows, repeats if orders is None else 1)
                matmul.grouped(device, inputs, first, queues, out, addend)
            return out

        hidden = layer(
            x, self._experts.ups, self._ups, top_k, torch.float32 if join else self._dtype
        )
        if join:
            hidden = join(hidden.view(rows, -1)).view(rows * top_k, -1)
        results = layer(hidden, self._experts.downs, self._downs, 1, torch.float32)
        out = device.empty(rows, results.shape[1])
        launch_tiles(device, kernels.combine, out.shape, results, routes, residual, out, top_k)
        return out


class PerHead:
    """Each head's matrix runs as an expert that every row has chosen."""

    def __init__(self, device: Device, matrices: Sequence[Matrix]) -> None:
        self._device, self._matrices = device, matrices
        (self._group,) = _group_by_layout(device, matrices)

    def __call__(self, x: Tensor, adapters: Adapters) -> Tensor:
        device, rows, heads, first = self._device, len(x), len(self._matrices), self._group.first
        expert_rows = device.empty(heads, rows + 1, dtype=torch.int32)
        device.launch(kernels.group_by_head, [heads], expert_rows, rows, ROWS=1024)
        out = device.empty(rows * heads, first.layout.width)
        queues = matmul.Queues(self._group.expert_table, expert_rows, 1)
        x, pairs = x.view(rows * heads, -1), Pairs(self._matrices, heads)
        addend = adapters.addend(x, first, pairs) if adapters.add_to(first) else None
        matmul.grouped(device, x, first, queues, out, addend)
        return out.view(rows, -1)


def _group_by_layout(device: Device, matrices: Sequence[Matrix]) -> list[_ExpertGroup]:
    alike = defaultdict(list)
    for expert, matrix in enumerate(matrices):
        alike[matrix.layout, matrix.bias is None, matrix.order is None].append(expert)

    groups = []
    for experts in alike.values():
        first, expert_table = matrices[experts[0]], array("q")
        for expert in experts:
            pairs = zip(first.tensors, matrices[expert].tensors, strict=True)
            expert_table.extend([expert, *(pointer_offset(*pair) for pair in pairs)])
        orders = None
        if first.order is not None:
            own_orders = {expert: matrices[expert].order for expert in experts}
            rows = (own_orders.get(expert) for expert in range(len(matrices)))
            orders = torch.stack([first.order if row is None else row for row in rows])
        groups.append(_ExpertGroup(first, device.upload(expert_table).view(-1, 5), orders))
    return groups
