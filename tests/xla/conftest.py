"""XLA's last stage, in LLVM, takes most of its time, and most tests here are not about that stage.

So it does little, except in the tests that ask for `optimised`: the operations and the workloads.
"""

import functools

import pytest
from xla.running import QUICKLY

from ferrule.backends.xla import runtime


@pytest.fixture
def optimised():
    """XLA compiles as it does for users."""


@pytest.fixture(autouse=True)
def quick_builds(request, monkeypatch):
    if "optimised" not in request.fixturenames:
        options = functools.partial(runtime.compile_options, **QUICKLY)
        monkeypatch.setattr(runtime, "compile_options", options)
