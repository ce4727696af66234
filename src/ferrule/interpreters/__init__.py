"""Write your own transformation, and the tools that are written that way.

The tools stand on `Interpreter`, `Noted` and `Marker` from `ferrule.extend`, as a user's own would.
"""

from ferrule.extend import Interpreter, Marker, Noted
from ferrule.interpreters.harvesting import harvest, plant, reap, sow
from ferrule.interpreters.latex.equations import tex_var, to_latex
from ferrule.interpreters.picture import to_dot
from ferrule.interpreters.rewriting import intercept, rewrite
from ferrule.interpreters.searching import FoundValue, find_by_value

__all__ = [
    "FoundValue",
    "Interpreter",
    "Marker",
    "Noted",
    "find_by_value",
    "harvest",
    "intercept",
    "plant",
    "reap",
    "rewrite",
    "sow",
    "tex_var",
    "to_dot",
    "to_latex",
]
