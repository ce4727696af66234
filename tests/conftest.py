"""Tests use a compile cache of their own, and are skipped if they lack a compiler."""

import gc
import os
import re
import sys
import tempfile
import zlib

import pytest

from ferrule.backends.cpu.ir.verify import verifying

# CI must run every test, so there a missing compiler stays a failure.
MAY_SKIP = os.environ.get("CI") != "true"
MISSING_COMPILER = re.compile(
    r"compiler '(cc|c\+\+|gfortran|flang)' was not found|\bcc: not found"
    r"|FileNotFoundError: .* with (clang|flang), which was not found"
)


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        pytest.skip("needs POSIX")


def pytest_addoption(parser):
    parser.addoption("--guard", choices=("end", "start"), help="put guard pages around buffers")
    parser.addoption("--one-in", type=int, default=1, help="run a fixed sample of the tests")


def pytest_collection_modifyitems(config, items):
    step = config.getoption("--one-in")
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % step == 0]


@pytest.fixture(autouse=True)
def guard_pages(request):
    side = request.config.getoption("--guard")
    if side is None:
        yield
        return
    from guarded import guarded

    with guarded(side):
        yield


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="ferrule-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ["FERRULE_CACHE_DIR"] = folder.name
    verifying.set(True)
    # With the heap of a long run, frequent collections take a seventh of the time.
    gc.set_threshold(50_000, 10, 100)


def skipped_for_want_of_a_compiler(report, path):
    if MAY_SKIP and report.failed and MISSING_COMPILER.search(str(report.longrepr)):
        report.outcome, report.longrepr = (
            "skipped",
            (str(path), 0, "needs a compiler that is missing"),
        )
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skipped_for_want_of_a_compiler((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skipped_for_want_of_a_compiler((yield), item.path)
