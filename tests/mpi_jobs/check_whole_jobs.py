"""The example, the manual, and each rank's share of the cores."""

import os
import re
import runpy
from pathlib import Path

import numpy as np
from ranks import SIZE, WORLD, check, sample
from threadpoolctl import threadpool_info

from ferrule import grad, jit
from ferrule.system.threads import thread_count


@check
def the_example_matches_its_serial_model():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "wave_tomography.py"))
    cells, steps = 20, 50  # the bands of three ranks differ in height
    rows = example["own_rows"](cells, WORLD)
    speed = 1 + 0.05 * sample(7, cells, cells)[0]
    expected = jit(grad(example["serial_problem"](cells, steps)))(speed)
    assert np.abs(expected[rows]).max() > 1e-3
    got = jit(grad(example["distributed_problem"](WORLD, cells, steps)))(speed[rows])
    np.testing.assert_allclose(got, expected[rows], 0, 1e-13 * np.abs(expected).max())
    if SIZE < 3:  # thousands of messages take long where ranks outnumber cores
        _, history = example["recover"](WORLD, cells, steps, iterations=12)
        assert history[-1] < history[0] / 3


@check
def the_manual():
    page, namespace = Path(__file__).parents[2] / "docs" / "mpi.md", {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, str(page), "exec"), namespace)


@check
def cores_are_shared():
    if SIZE > 1:
        assert SIZE * thread_count() <= max(os.cpu_count(), SIZE)
        import scipy.linalg  # noqa: F401  (it brings a BLAS of its own)

        limits = [x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"]
        assert all(limit <= thread_count() for limit in limits)
