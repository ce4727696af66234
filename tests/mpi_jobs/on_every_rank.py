"""Runs the checks of `check_*.py`: `mpiexec -n 3 python on_every_rank.py [name ...]`.

A launch is slow, so all share one. A failure ends the job with its traceback.
"""

import importlib
import sys
from pathlib import Path

from ranks import CHECKS, RANK, WORLD

for path in sorted(Path(__file__).parent.glob("check_*.py")):
    importlib.import_module(path.stem)

for name in sys.argv[1:] or CHECKS:
    CHECKS[name]()
    WORLD.Barrier()
    if RANK == 0:
        print("passed", name, flush=True)
