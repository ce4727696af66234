"""Python, C, Numba and LAPACK, callbacks and effects, with real copies to and from a GPU."""

import pytest
from xla.test_custom_calls import *  # noqa: F403


@pytest.fixture(autouse=True)
def device():
    """In place of the recording driver, the real one."""
