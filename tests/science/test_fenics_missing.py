"""Without DOLFINx the module imports, and its functions say how to install it."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["dolfinx", "ufl", "basix"]))  # importing any of them now fails
from ferrule.science import fenics
try:
    fenics.{call}
except ImportError as error:
    print(error)
"""


@pytest.mark.parametrize("call", ["solve(None, None, [])", "assemble(None, [])"])
def test_a_missing_dolfinx_names_the_install_command(call):
    command = [sys.executable, "-c", SCRIPT.format(call=call)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "conda install -c conda-forge fenics-dolfinx" in done.stdout
