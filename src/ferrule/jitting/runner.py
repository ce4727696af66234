"""The executable of a program, made on first use and dropped with the program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ferrule.core import hooks
from ferrule.core.array import Array, HostArray, concrete
from ferrule.core.memory import require_room_for
from ferrule.core.program import Program
from ferrule.system.loading import load
from ferrule.transforms.sized import for_every_size

if TYPE_CHECKING:
    from ferrule.backends.cpu.runtime.executable import Executable


def executable_of(program: Program) -> Executable:
    if "cpu executable" not in program.derived:
        # Importing the compiler takes a while, and eager programs never need it.
        compiled = load("ferrule.backends.cpu.runtime.executable").Executable(program)
        program.derived["cpu executable"] = compiled
    return program.derived["cpu executable"]


def contiguous(values: np.ndarray) -> np.ndarray:
    """`values` as compiled code reads them, which is a copy only if it has to be."""
    flags = values.flags
    if flags.c_contiguous and flags.aligned:
        return values
    require_room_for(values)
    return np.array(values, order="C")


def _run_on_cpu(program: Program, operands: Sequence[Array]) -> list[Array]:
    values = [contiguous(concrete(x, "running compiled code")) for x in operands]
    executable, sizes = for_every_size(lambda own, sizes: (executable_of(own), sizes), program)
    return list(map(HostArray, *executable(values, sizes)))


hooks.program_runners["cpu"] = _run_on_cpu
