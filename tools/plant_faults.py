"""Plant faults in the compiler's passes, one at a time, and check that the tests catch each.

    python tools/plant_faults.py [NUMBER ...]

The faults go into a temporary copy of the source. Each makes some programs silently wrong.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
# The part of `make test` that is about the compiler.
TESTS = ["tests/compiler", "tests/fuzz", "tests/effects", "tests/numpy_api/test_traced_indices.py"]
# A fault can keep a solver from converging, and pytest waits for that test even after a failure.
OPTIONS = ["-qx", "--tb=no", "-n", "2", "-o", "faulthandler_timeout=120"]


class Fault(NamedTuple):
    meaning: str
    file: str
    right: str
    wrong: str

    def planted_in(self, root):
        path = root / "src" / "ferrule" / "backends" / self.file
        text = path.read_text()
        assert text.count(self.right) == 1, f"{self.file} no longer has {self.right!r} once"
        return path, text.replace(self.right, self.wrong)


FAULTS = [
    Fault(
        "Operations are shared although their parameters differ",
        "simplify.py",
        "*map(self._identity, operands), *known.items())",
        "*map(self._identity, operands))",
    ),
    Fault(
        "A bounds check leaves a loop that may run no steps",
        "simplify.py",
        "primitive is prims.check_bounds_p and not self.hoists_checks",
        "False",
    ),
    Fault(
        "A scan that runs backwards reads its rows forwards",
        "cpu/lowering/lower.py",
        "*(_row(x, row) for x in xs)",
        "*(_row(x, step) for x in xs)",
    ),
    Fault(
        "A fused nest takes a value from the wrong element",
        "cpu/passes/fuse.py",
        "store.indices == expr.args[1:] and store.guard",
        "store.guard",
    ),
    Fault(
        "A fused nest reads a sum before it is complete",
        "cpu/passes/fuse.py",
        "same_element and store.combine is None",
        "same_element",
    ),
    Fault(
        "An update is made in place although its neighbours are still to be read",
        "cpu/passes/coalesce.py",
        "all(building.is_undisturbed(at, written, statement.counters) for at in reads)",
        "True",
    ),
    Fault(
        "What the next step of a loop needs is taken for dead",
        "cpu/passes/liveness.py",
        "live | own | self._exposed[statement]",
        "live | own",
    ),
    Fault(
        "Tiles read rows that belong to other tiles",
        "cpu/passes/tile_groups.py",
        "self.axes & other.axes",
        "self.axes | other.axes",
    ),
    Fault(
        "Each tile starts its chunk's sum at zero",
        "cpu/passes/tile.py",
        "s._replace(initialises=False) if s.buffer in reduced else s for s",
        "s for s",
    ),
    Fault(
        "A loop reads a stale copy of an array that it changes",
        "cpu/passes/repack.py",
        "axis is None or expr.payload in changing",
        "axis is None",
    ),
    Fault(
        "Lanes of a scatter may land on the same element",
        "cpu/passes/vectorize.py",
        "[index for index in store.indices if counter in index.counters] == [counter]",
        "True",
    ),
    Fault(
        "Steps that depend on each other become lanes",
        "cpu/passes/element_loops.py",
        "gap.payload == 0 or gap.payload % step != 0",
        "True",
    ),
    Fault(
        "A masked product skips a factor that is NaN",
        "cpu/ir/masks.py",
        ' and expr.dtype.kind != "f":',
        ":",
    ),
    Fault(
        "A buffer gets a slot that is too small",
        "cpu/passes/memory.py",
        "- buffer.bytes) >= 0",
        "- buffer.bytes) >= -4096",
    ),
]


def first_failure(fault):
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        shutil.copytree(ROOT / "src", copy / "src")
        path, text = fault.planted_in(copy)
        path.write_text(text)
        command = [sys.executable, "-m", "pytest", *OPTIONS, *TESTS]
        settings = os.environ | {"PYTHONPATH": str(copy / "src")}
        done = subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)
    failure = re.search(r"^FAILED (\S+)", done.stdout, re.MULTILINE)
    if not failure and done.returncode:
        sys.exit(f"pytest did not run:\n{done.stdout}{done.stderr}")
    return failure and failure[1]


def main():
    missed = 0
    for number in map(int, sys.argv[1:] or range(len(FAULTS))):
        failure = first_failure(FAULTS[number])
        missed += not failure
        verdict = f"caught by {failure}" if failure else "MISSED"
        print(f"{number:2} {FAULTS[number].meaning}: {verdict}", flush=True)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
