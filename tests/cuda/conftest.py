import pytest

pytest.importorskip("triton")

from tests.cuda.support import case_id


def pytest_generate_tests(metafunc):
    if cases := getattr(metafunc.function, "cases", None):
        values = [pytest.param(*case.values(), id=case_id(case)) for case in cases]
        metafunc.parametrize(list(cases[0]), values)
