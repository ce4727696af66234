"""Write your own transformation, and the tools that are written that way.

`interpreter`, `notes`, `numbers`, `markers`, `tracing` and `entering` are the machinery, and know
Ferrule's internals. The tools stand on `Interpreter`, `Noted` and `Marker`, as a user's own would.
"""

from ferrule.interpreters.harvesting import harvest, plant, reap, sow
from ferrule.interpreters.interpreter import Interpreter
from ferrule.interpreters.latex.equations import tex_var, to_latex
from ferrule.interpreters.markers import Marker
from ferrule.interpreters.notes import Noted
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
