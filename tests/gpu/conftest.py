"""These tests need an NVIDIA GPU, and fail without one: a skip could pass for a success."""

import pytest


@pytest.fixture
def optimised():
    """Here every test is."""


def pytest_collection_finish(session):
    from ferrule.backends.xla import runtime

    if (platform := runtime.platform()) != "cuda":
        pytest.exit(
            f'these tests need an NVIDIA GPU, but the best device that XLA finds is "{platform}". '
            'Check that nvidia-smi lists one, and run pip install "ferrule[cuda]".',
            returncode=1,
        )
