"""Writing a bridge: running Ferrule functions inside another framework.

A `Bridge` turns a call on the framework's tensors into a `Piece`, which gives its own derivatives
and batches. Run that on NumPy arrays, as a `CustomCall` of XLA's, or as a `StableHloModule`.
"""

from ferrule.core.padded import padded
from ferrule.core.primitive import in_reverse_mode
from ferrule.core.source import is_library, treat_as_library
from ferrule.embedding.calls import Bridge, Operand, UnsupportedTensorError, private_function
from ferrule.embedding.custom_call import CustomCall
from ferrule.embedding.pieces import Piece
from ferrule.embedding.portable import Assertion, NotPortableError, StableHloModule

__all__ = [
    "Assertion",
    "Bridge",
    "CustomCall",
    "NotPortableError",
    "Operand",
    "Piece",
    "StableHloModule",
    "UnsupportedTensorError",
    "in_reverse_mode",
    "is_library",
    "padded",
    "private_function",
    "treat_as_library",
]
