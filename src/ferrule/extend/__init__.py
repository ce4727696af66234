"""What a package that adds primitives, interpreters or native calls needs beyond the public API.

`ferrule.mpi`, `foreign`, `science`, `bridges` and `interpreters` use nothing else.
"""

from ferrule.core.dims import Size
from ferrule.core.primitive import Axes, Operands, Params, Tangents
from ferrule.core.program import Equation, Program, rebuild, regions
from ferrule.core.source import Source, at_source, current_source
from ferrule.extend import llvm
from ferrule.interpreting.interpreter import Interpreter
from ferrule.interpreting.markers import Marker
from ferrule.interpreting.notes import Noted

__all__ = [
    "Axes",
    "Equation",
    "Interpreter",
    "Marker",
    "Noted",
    "Operands",
    "Params",
    "Program",
    "Size",
    "Source",
    "Tangents",
    "at_source",
    "current_source",
    "llvm",
    "rebuild",
    "regions",
]
