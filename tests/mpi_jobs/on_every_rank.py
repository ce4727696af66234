"""Runs the checks of `check_*.py`: `mpiexec -n 3 python on_every_rank.py [--all | name ...]`.

A launch is slow, so all share one. A failure ends the job with its traceback. Without `--all`, the
slow checks are left out.
"""

import importlib
import sys
from pathlib import Path

from ranks import CHECKS, RANK, SLOW_CHECKS, WORLD

for path in sorted(Path(__file__).parent.glob("check_*.py")):
    importlib.import_module(path.stem)

every = CHECKS | SLOW_CHECKS
for name in every if "--all" in sys.argv else sys.argv[1:] or CHECKS:
    every[name]()
    WORLD.Barrier()
    if RANK == 0:
        print("passed", name, flush=True)
