import pytest
import torch

from surefoot.backends.cpu import isa as instruction_sets


@pytest.fixture(params=instruction_sets.supported())
def isa(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
