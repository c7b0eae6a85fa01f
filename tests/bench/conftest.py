from contextlib import ExitStack

import pytest

from bench.lab import Lab
from tests.support.programs import program


@pytest.fixture(scope="module")
def programs():
    return [program(name) for name in ("curl", "nginx", "squid")]


@pytest.fixture(scope="module")
def lab(programs):
    with ExitStack() as stack:
        yield Lab(stack, rounds=3, quick=True)
