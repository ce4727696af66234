import numpy as np
import pytest

from ferrule.backends.cpu.native import link

_SSE2 = frozenset({"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"})
_AVX2 = _SSE2 | {"sse3", "ssse3", "sse4.1", "sse4.2", "crc32", "avx", "avx2", "fma"}


@pytest.fixture(params=["host", "avx2", "sse2"])
def processor(request, monkeypatch):
    """Compile for this processor, and for older ones whose code it can run."""
    if request.param != "host":
        features = {"avx2": _AVX2, "sse2": _SSE2}[request.param]
        if not features <= link.host().features:
            pytest.skip(f"this processor lacks {request.param}")
        older = link.Processor(link.host().triple, "x86-64", features)
        monkeypatch.setattr(link, "host", lambda: older)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield
