import pytensor
import pytest


@pytest.fixture(autouse=True)
def without_c_compiler():
    """Ferrule needs none, and the references would spend minutes in it."""
    with pytensor.config.change_flags(cxx=""):
        yield
