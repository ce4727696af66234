"""What a package that adds primitives, interpreters or native calls needs beyond the public API.

`ferrule.mpi`, `foreign`, `science`, `bridges` and `interpreters` use nothing else.
"""

from typing import TYPE_CHECKING

from ferrule.arguments import function_name, require_callable
from ferrule.core.dims import Dim, Size
from ferrule.core.obligations import Obligation
from ferrule.core.primitive import Axes, Operands, Params, Tangents
from ferrule.core.program import DeferredProgram, Equation, Program
from ferrule.core.source import Source, at_source, current_source
from ferrule.extend import llvm, native, staging
from ferrule.extend.closures import Closure, close_over, jit_solver
from ferrule.extend.kernels import Dtypes, Kernel, def_leading_batch, require_size
from ferrule.extend.messages import Message, tie
from ferrule.extend.signatures import Signature
from ferrule.interpreting.interpreter import Interpreter
from ferrule.interpreting.markers import Marker
from ferrule.interpreting.notes import Noted
from ferrule.primitives.elementwise import add_any as add_any_p
from ferrule.primitives.random_bits import threefry as threefry_p
from ferrule.system.loading import load as load_module
from ferrule.transforms.checkpoint import recomputed
from ferrule.transforms.stage import stage
from ferrule.transforms.vmap import mapping_by

__all__ = [
    "Axes",
    "Closure",
    "DeferredProgram",
    "Dim",
    "Dtypes",
    "Equation",
    "Interpreter",
    "Kernel",
    "Marker",
    "Message",
    "Noted",
    "Obligation",
    "Operands",
    "Params",
    "Program",
    "Signature",
    "Size",
    "Source",
    "Tangents",
    "add_any_p",
    "at_source",
    "close_over",
    "current_source",
    "def_leading_batch",
    "embedding",
    "function_name",
    "jit_solver",
    "llvm",
    "load_module",
    "mapping_by",
    "native",
    "recomputed",
    "require_callable",
    "require_size",
    "stage",
    "staging",
    "threefry_p",
    "tie",
]

if TYPE_CHECKING:
    from ferrule.extend import embedding
else:

    def __getattr__(name: str) -> object:
        """`embedding` imports both back ends, so it is loaded only when it is asked for."""
        if name != "embedding":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return load_module("ferrule.extend.embedding")
