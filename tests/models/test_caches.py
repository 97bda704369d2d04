"""What layers keep is allocated by group, and a borrowed KV is its owner's."""

from dataclasses import replace

import pytest
import torch

from surefoot.backends import open_backend
from surefoot.backends.ops import Attention, Convolution
from surefoot.core.batch import Span
from surefoot.core.config import EngineConfig
from surefoot.models.caches import Borrowed, Caches, GroupBytes, Paged, group_bytes
from tests.models.helpers import DEVICES


def backend(device="reference"):
    return open_backend(EngineConfig(model="", device=device), "float32")


def test_groups_count_each_cache_once():
    ops, convolution = backend(), Convolution(torch.ones(4, 10))
    keeps = [(Paged(2, 16),), (Paged(1, 16, window=8),), (), (convolution,), (Borrowed(1),)]
    caches = Caches(ops, keeps, pages=2, window_pages=1)

    assert [len(group) for group in (caches.paged, caches.windowed, caches.recurrent)] == [1, 1, 1]
    assert caches.layers[4][0] is caches.windowed[0]
    assert group_bytes(ops, keeps) == GroupBytes(8192, 4096, state=120, draft_row=40)


@pytest.mark.parametrize("device", DEVICES)
def test_a_borrower_attends_as_if_it_had_stored_its_owners_kv(device):
    ops, layer, generator = backend(device), Attention(4, 2, 16, 0.25), torch.Generator()
    first, second, kv = torch.randn(3, 8, 64, generator=generator.manual_seed(0))
    keeps = [(Paged(2, 16),), (Borrowed(0),), (Paged(2, 16),)]
    (owned,), (borrowed,), (separate,) = Caches(ops, keeps, pages=1).layers

    def forward(rows):
        q1, q2, shared = (ops.feed(each, rows) for each in (first, second, kv))
        return ops.concat(
            [
                ops.attention(ops.concat([q1, shared]), rows, owned, layer),
                ops.attention(q2, rows, borrowed, replace(layer, borrows=True)),
                ops.attention(ops.concat([q2, shared]), rows, separate, layer),
            ]
        )

    run = ops.compile(forward, 8, eager=False)
    for span in (Span([0], 0, [1] * 8), Span([0], 8, [1] * 3)):
        owner, borrower, expected = run([span]).chunk(3, dim=1)
        assert torch.equal(borrower, expected) and not torch.equal(borrower, owner)
