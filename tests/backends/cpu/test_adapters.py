import pytest
import torch

from surefoot.backends.cpu.backend import CpuBackend
from surefoot.backends.weights import LowRank
from tests.backends import adapted


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("op", adapted.OPS)
def test_rows_get_their_own_adapter_s_terms_with_the_bits_that_they_have_alone(isa, op, precision):
    exact = precision == "float32" and op != "int8"
    adapted.check(CpuBackend(precision, isa, threads=2), op, 1e-5 if exact else 0.03)


@pytest.mark.parametrize(("a", "b"), [((2, 33), (8, 2)), ((2, 32), (9, 2)), ((2, 32), (8, 3))])
def test_a_term_of_another_shape_is_refused(isa, a, b):
    backend = CpuBackend("float32", isa, threads=1)
    matrix = backend.matrix(torch.ones(8, 32))
    with pytest.raises(ValueError, match="adapter"):
        backend.adapter([(matrix, LowRank(torch.ones(a), torch.ones(b)))])
