import numpy as np
import pytest
from processors import RUNNABLE, compiling_for


@pytest.fixture(params=[name for name in ("host", "avx2", "sse2") if name in RUNNABLE])
def processor(request):
    """Compile for this processor, and for older ones whose code it can run."""
    with compiling_for(request.param):
        yield


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield
