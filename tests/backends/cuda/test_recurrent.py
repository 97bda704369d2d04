"""The convolution and linear attention, from graphs with padding."""

import pytest
import torch

from surefoot.backends.cuda.backend import CudaBackend
from surefoot.core.batch import Branch, Replay
from tests.backends import recurrent
from tests.backends.cuda.devices import MetaDevice, StrictDevice
from tests.backends.cuda.support import ON_GPU, new_device
from tests.backends.recurrent import Layer, span

FIRST = ["convolution", "qwen3.8", "nemotron"]  # What `make gpu` has time for.


def opened():
    """States are float32 in every precision."""
    return CudaBackend("float32", new_device() if ON_GPU else StrictDevice())


def with_layers(*interpreted, quick=None):
    def marks(name):
        later = ON_GPU and name not in FIRST
        return [pytest.mark.exhaustive] * later + [pytest.mark.slow] * (name != quick)

    names = recurrent.LAYERS | recurrent.OTHER_SIZES if ON_GPU else interpreted
    return pytest.mark.parametrize("name", [pytest.param(n, marks=marks(n)) for n in names])


@with_layers("small convolution", "small mamba2", "long keys")
def test_chains_snapshots_trees_and_replays_match_the_reference(name):
    recurrent.check_against_the_reference(opened(), name, 70 if ON_GPU else 5)


@with_layers("short convolution", "small mamba2")
def test_cuts_snapshots_and_poisoned_neighbours_change_no_bit(name):
    recurrent.check_chunks(opened(), opened(), name, 250 if ON_GPU else 12)


@with_layers("short convolution", "small delta", quick="short convolution")
def test_a_branch_and_its_replay_have_the_bits_of_a_chain(name):
    recurrent.check_trees(opened(), opened(), name, 1, nodes=60 if ON_GPU else 8)


@pytest.mark.slow
def test_a_replay_moves_each_layer_on_by_its_own_inputs():
    backend = opened()
    layers = [Layer(backend, name, eager=True) for name in ["short convolution", "small delta"] * 2]
    for token, layer in enumerate(layers):
        layer(span(0, [9], saves=[(1, 3)], branches=[Branch(token, [6])]))

    backend.replay([layer.cache for layer in layers], [Replay(3, [6])])

    for token, layer in enumerate(layers):
        assert torch.equal(layer(span(2, [5], 3))[0], layer(span(0, [9, token, 5]))[-1])


def test_a_replay_takes_one_launch_for_each_shape_and_no_wait():
    device = MetaDevice()
    backend = CudaBackend("float16", device)
    layers = [Layer(backend, name, eager=True) for name in ["convolution", "delta"] * 3]
    backend.replay([layer.cache for layer in layers], [Replay(1, [0, 3])])
    assert device.events == ["save_inputs", "scan_states"]
