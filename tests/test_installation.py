"""The built wheel works away from the checkout with no C compiler, and is light to import."""

import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from process.support import run_python

PROGRAM = """
import sys
sys.path[:0] = sys.argv[1:]
import ferrule, ferrule.numpy as xp
assert ferrule.__file__.startswith(sys.argv[1])
derivatives = ferrule.jit(ferrule.vmap(ferrule.grad(lambda x: xp.sum(x**3))))(xp.ones((400, 500)))
print(float(derivatives.sum()), "jax" in sys.modules)
"""


def test_the_wheel_runs_on_its_own(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run([*build, Path(__file__).parents[1]], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("ferrule-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert (tmp_path / "site" / "ferrule" / "py.typed").exists()
    # Without `site`, the editable installation is not seen; with no PATH, neither is a compiler.
    places = [tmp_path / "site", sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    environment = {"PATH": "", "FERRULE_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-S", "-c", PROGRAM, *places]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert printed.split() == ["600000.0", "False"]


def test_importing_loads_nothing_heavy():
    code = """
        import sys, ferrule
        assert ferrule.grad(ferrule.numpy.sin)(0.0) == 1
        print(*{"scipy", "llvmlite", "jax", "mpi4py", "numba"} & sys.modules.keys())
    """
    assert run_python(code).strip() == ""
