"""The self-check at start."""

import pytest
import torch

from surefoot import ConfigError
from surefoot.backends import open_backend
from surefoot.backends.cuda import self_check, start
from surefoot.backends.cuda.backend import CudaBackend
from surefoot.backends.cuda.device import Interpreter
from surefoot.backends.ops import Convolution, LinearAttention
from surefoot.core.batch import Span
from surefoot.core.config import EngineConfig
from tests.backends.cuda.support import needs_interpreter, opened, randn, with_precisions

pytestmark = pytest.mark.slow


@with_precisions("probe", self_check.PROBES)
def test_the_self_check_passes(probe, precision):
    self_check.check_probe(opened(precision), probe, self_check.PROBES[probe])


@with_precisions("head_dim", [16])
def test_the_check_of_attention_passes(head_dim, precision):
    self_check.check_attention(opened(precision), head_dim)


@pytest.mark.thorough
@with_precisions("kv_format", ["fp8", "int8"])
def test_the_check_of_latent_attention_passes_with_an_8_bit_kv(kv_format, precision):
    self_check.check_attention(opened(precision, kv_format), 8, 24)


ONES = torch.ones(2)
RECURRENT = {
    "the convolution": Convolution(torch.ones(4, 16), activation="silu"),
    "linear attention": LinearAttention("delta", 1, 1, 16, 16, ONES[:1], ONES[:1]),
    "mamba2": LinearAttention("mamba2", 2, 1, 8, 8, ONES, ONES, ONES),
}


@with_precisions("layer", RECURRENT)
def test_the_check_of_a_recurrent_layer_passes(layer, precision):
    self_check.check_recurrent(opened(precision), RECURRENT[layer])


class Faulty(Interpreter):
    """Spoils what one kernel writes. If `racy`, then only in launches that overlap."""

    needs_self_check = True

    def __init__(self, kernel, output, spoil, racy=False):
        super().__init__()
        self.overlaps, self._racy = True, racy
        self._fault = kernel, output, spoil

    def launch(self, kernel, grid, *arguments, **constants):
        super().launch(kernel, grid, *arguments, **constants)
        name, output, spoil = self._fault
        if kernel.__name__ == name and (self.overlaps or not self._racy):
            self.enqueue(spoil, arguments[kernel.arg_names.index(output)])


def last_bit_in_batches(out):
    out.view(torch.int32).add_(len(out) > 1)


@pytest.fixture
def open_faulty(monkeypatch, request):
    """Starts as on a GPU that has not been checked yet, with one probe."""

    def start_with(probe, *fault, **options):
        monkeypatch.setattr(self_check, "PROBES", {probe: self_check.PROBES[probe]})
        device = Faulty(*fault, **options)
        monkeypatch.setattr(start, "Interpreter", lambda: device)
        open_backend(EngineConfig(model="", device="cuda"), "float16", gpu=id(request.node))
        return device

    return start_with


@needs_interpreter
@pytest.mark.parametrize(
    ("probe", "fault", "message"),
    [
        (
            "the mixture of experts",
            ("combine", "out", torch.Tensor.neg_),
            "differs from the reference",
        ),
        (
            "the mixture of experts",
            ("combine", "out", last_bit_in_batches),
            "gives a row other bits",
        ),
        (
            "the sampler",
            ("pick_tokens", "answers", lambda out: out[:1].add_(1)),
            "differs from the ref",
        ),
    ],
)
def test_a_wrong_kernel_stops_the_start(probe, fault, message, open_faulty, caplog):
    with pytest.raises(ConfigError, match=f"self-check has failed .* {probe} {message}"):
        open_faulty(probe, *fault)
    assert "Turning kernel overlap" in caplog.text


@needs_interpreter
def test_a_kernel_that_is_wrong_only_with_overlap_turns_it_off_for_later_engines_too(
    open_faulty, caplog
):
    for _ in range(2):
        device = open_faulty("an MLP with its norms", "add", "out", torch.Tensor.neg_, racy=True)
        assert not device.overlaps
    assert caplog.text.count("Turning kernel overlap") == 1


def first_use(device, attention=False):
    backend = CudaBackend("float16", device, self_check=True)
    if attention:
        return backend.kv_cache(1, 1, 16)
    table = backend.matrix(randn(8, 16))
    run = backend.compile(lambda rows: backend.embed(table, rows), 20, eager=False)
    backend.logits(randn(1, 16), [0], table)
    return run


@needs_interpreter
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("attention", ("copy_slots", "cache", torch.Tensor.neg_)),
        ("a pass", ("embedding", "out", last_bit_in_batches)),
        ("the output layer", ("matmul", "out", last_bit_in_batches)),
    ],
)
def test_a_model_whose_bits_follow_the_batch_stops_the_start(name, fault):
    with pytest.raises(ConfigError, match=f"{name} gives a row other bits"):
        first_use(Faulty(*fault), attention=name == "attention")


@needs_interpreter
@pytest.mark.parametrize(
    ("name", "kernel"), [("the convolution", "save_inputs"), ("linear attention", "scan_states")]
)
def test_a_wrong_state_stops_the_start(name, kernel):
    device = Faulty(kernel, "states", lambda states: states.mul_(1.001))
    device.overlaps = False
    with pytest.raises(ConfigError, match=f"{name} gives a row other bits"):
        CudaBackend("float16", device, self_check=True).recurrent_cache(RECURRENT[name], 1, 0)


@needs_interpreter
def test_a_pass_is_captured_again_once_overlap_is_off(caplog):
    device = Faulty("embedding", "out", last_bit_in_batches, racy=True)
    run = first_use(device)
    alone = run([Span([0], 0, [3])]).clone()
    assert torch.equal(run([Span([0], 0, [3, 4])])[:1], alone)
    assert not device.overlaps and "a pass gives a row other bits" in caplog.text
