import pytest
import torch

from surefoot.backends.cpu.backend import CpuBackend
from surefoot.backends.ops import LinearAttention
from tests.backends import recurrent

each_layer = pytest.mark.parametrize("name", recurrent.LAYERS)


@each_layer
def test_recurrent_ops_match_the_reference(isa, name):
    recurrent.check_against_the_reference(CpuBackend("float32", isa, 2), name)


@each_layer
def test_chunks_snapshots_and_threads_change_no_bit(isa, name):
    recurrent.check_chunks(CpuBackend("float32", isa, 1), CpuBackend("float32", isa, 3), name)


@each_layer
@pytest.mark.parametrize("length", [1, 2, 40])
def test_a_tree_and_its_replay_have_the_bits_of_a_prompt(isa, name, length):
    one, three = CpuBackend("float32", isa, 1), CpuBackend("float32", isa, 3)
    recurrent.check_trees(one, three, name, length)


def test_a_decaying_state_skips_the_subnormals_and_the_caller_keeps_them(isa):
    backend, zero = CpuBackend("float32", isa, 1), torch.zeros(1)
    layer = LinearAttention("mamba2", 1, 1, 1, 1, -torch.ones(1), zero, zero, (1.0, 1.0))
    cache = backend.recurrent_cache(layer, 1, 0)
    qkv = torch.tensor([[1.0, 1.0, 1.0]] + [[1e20, 0.0, 0.0]] * 99)  # Row i gives 1e20 / e^i.

    def forward(rows):
        return backend.linear_attention(qkv, torch.zeros(100, 1), rows, cache)

    out = backend.compile(forward, 100, eager=True)([recurrent.span(0, [0] * 100)])[:, 0]

    assert (out[:88] > 0).all() and (out[90:] == 0).all()
    assert torch.tensor(1e-40) * 2 > 0
