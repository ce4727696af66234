"""Tests neither read nor fill the user's own compile cache."""

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder(tmp_path_factory):
    os.environ["FERRULE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
