"""From a call with another framework's trees of tensors, to a piece and its operands."""

from __future__ import annotations

import abc
import contextlib
import pkgutil
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.arguments import FlatFunction, function_name, require_callable
from ferrule.core.array import Array, as_array, is_weak
from ferrule.core.errors import ConcretizationError
from ferrule.core.flags import Flags, marked, merge, unmarked
from ferrule.core.guests import admitting
from ferrule.core.program import Program
from ferrule.core.source import located
from ferrule.core.trace import EAGER, under
from ferrule.core.types import ShapedArray, as_dtype
from ferrule.embedding.pieces import Piece
from ferrule.embedding.unknown_sizes import UNKNOWN, trace_with_unknowns
from ferrule.jitting.guards import Guards, trace_guarded
from ferrule.jitting.keys import exactly, structure_key
from ferrule.transforms.stage import stage
from ferrule.tree_util import PyTreeDef

Tensor = TypeVar("Tensor")


class Operand(NamedTuple, Generic[Tensor]):
    """A framework's tensor with its type. A size that is not known yet is None.

    A `weak` one takes its precision from what it is combined with, as a Python number does.
    """

    tensor: Tensor
    shape: Sequence[int | None]
    dtype: DTypeLike
    weak: bool = False


class UnsupportedTensorError(Exception):
    """Raised by `Bridge.describe`. Its message follows the argument's name: "is sparse"."""


_INTEGERS = (int, np.integer, np.bool_)
_NUMBERS = (*_INTEGERS, float, complex, np.inexact)
# Plain numbers are traced if they can be, so that a new value needs no new compilation. If the
# function needs their values, as for a size, the integers are fixed, and failing that all of them.
_FIXED_KINDS: Sequence[tuple[type, ...]] = ((), _INTEGERS, _NUMBERS)


class Bridge(abc.ABC, Generic[Tensor]):
    """A Ferrule function that is called with a framework's tensors. Each framework has a subclass.

    It is traced once for each structure and set of types of its arguments. The class attributes
    `name`, `dtype_advice` and `size_advice` are for error messages.
    """

    name: ClassVar[str]
    tensor_types: ClassVar[tuple[type, ...]]
    dtype_advice: ClassVar[str] = "Convert it"
    size_advice: ClassVar[str] = "Give it a fixed size."

    def __init__(self, function: Callable[..., object]) -> None:
        require_callable(self.name, function)
        self._function = function
        self._label = f"{self.name}({function_name(function)})"
        self._fixed_kinds: dict[Hashable, tuple[type, ...]] = {}
        self._traced: dict[Hashable, tuple[Piece, PyTreeDef, Guards]] = {}

    @abc.abstractmethod
    def describe(self, leaf: object) -> Operand[Tensor] | None:
        """The `Operand` for a leaf of the arguments, or None if that is not a tensor."""

    @abc.abstractmethod
    def from_numpy(self, values: np.ndarray) -> Tensor:
        """A tensor for an argument that is a number or a NumPy array."""

    @abc.abstractmethod
    def constant(self, tensor: Tensor) -> np.ndarray:
        """The values of a tensor that the function closes over.

        Raise `self.closed_over(...)` for one that could have a gradient.
        """

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        """A context around the user's Python, which may compute with tensors of its own."""
        return contextlib.nullcontext()

    def result_dtype(self, dtype: np.dtype) -> np.dtype:
        """The dtype in which the framework gets a result of `dtype`."""
        return dtype

    def closed_over(self, what: str) -> Exception:
        """The error for a function that closes over `what`, such as "a parameter"."""
        # Not a TypeError, on which a framework's operators would try another way.
        return NotImplementedError(
            located(
                f"a function under {self.name} cannot close over {what}: that would become a "
                "constant, with no gradient and no later value. Pass it as an argument."
            )
        )

    def trace(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Piece, list[Tensor], PyTreeDef]:
        """The piece for a call, the tensors to run it on, and the structure of its result."""
        flat = FlatFunction(self._function, args, kwargs)
        outline: Any = (flat.in_tree, *(type(x) for x in flat.leaves if isinstance(x, _NUMBERS)))
        start = _FIXED_KINDS.index(self._fixed_kinds.get(outline, ()))
        choices = {
            tuple(_is_fixed(leaf, kinds) for leaf in flat.leaves): kinds
            for kinds in _FIXED_KINDS[start:]
        }
        while True:
            fixed = next(iter(choices))
            kinds = choices.pop(fixed)
            try:
                traced = self._trace_with(flat, fixed)
            except TypeError as error:
                if not _wants_values(error):
                    raise
                if not choices:
                    error.add_note(
                        f"{self._label} can be compiled for the value of a Python number, but not "
                        "for that of a tensor."
                    )
                    raise
            else:
                if any(isinstance(x, _NUMBERS) for x in marked(flat.leaves, fixed)):
                    self._fixed_kinds[outline] = kinds
                return traced

    def _trace_with(
        self, flat: FlatFunction, fixed: Flags
    ) -> tuple[Piece, list[Tensor], PyTreeDef]:
        constants = marked(flat.leaves, fixed)
        places = unmarked(range(len(fixed)), fixed)
        operands = [self._operand(flat, place) for place in places]
        signature = *map(exactly, constants), *(x[1:] for x in operands)
        key = (structure_key(flat.in_tree), fixed, *signature)
        if key not in self._traced or not self._traced[key][2].hold():

            def flat_function(*inputs: Array) -> list[Array]:
                results = flat(*merge(fixed, constants, inputs))
                return [self._as_result(x) for x in results]

            def record(types: Sequence[ShapedArray]) -> Program:
                with under(EAGER), self.tracing(), admitting(self.tensor_types, self.constant):
                    program, captures = stage(
                        flat_function,
                        types,
                        self._label,
                        [weak for _, _, weak in operands],
                        lambda number: flat.describe_input(places[number]),
                    )
                if captures:
                    raise TypeError(
                        located(f"{self._label} closes over a traced value. Make it an argument.")
                    )
                return program

            types = [type for _, type, _ in operands]
            program, _, guards = trace_guarded(
                flat,
                lambda: (trace_with_unknowns(record, types, self.size_advice), []),
                key in self._traced,
            )
            self._traced[key] = Piece.of(flat.name, program), flat.out_tree, guards
        piece, out_tree, _ = self._traced[key]
        return piece, [x[0] for x in operands], out_tree

    def _as_result(self, x: Array) -> Array:
        dtype = self.result_dtype(x.dtype)
        return x if dtype == x.dtype else prims.convert(x, dtype)

    def _operand(self, flat: FlatFunction, place: int) -> tuple[Tensor, ShapedArray, bool]:
        """The tensor for a leaf, its type, and whether that is weak."""
        leaf = flat.leaves[place]
        try:
            operand = self.describe(leaf)
            if operand is None and isinstance(leaf, (Array, np.ndarray, *_NUMBERS)):
                made = self.describe(self.from_numpy(np.array(as_array(leaf))))
                operand = made and made._replace(weak=is_weak(leaf))
            if operand is None:
                raise UnsupportedTensorError(
                    f"is {leaf!r:.60} (of type {type(leaf).__name__}), which is not a tensor, a "
                    "number or a string. Pass what it holds in a plain tuple, list or dict, or "
                    "close over it if it holds no tensors."
                )
            return operand.tensor, self._type_of(operand), operand.weak
        except UnsupportedTensorError as problem:
            raise TypeError(located(f"{flat.describe_input(place)} {problem}")) from None

    def _type_of(self, operand: Operand[Tensor]) -> ShapedArray:
        try:
            dtype = as_dtype(operand.dtype)
        except TypeError:
            raise UnsupportedTensorError(
                f"has the dtype {operand.dtype}, which Ferrule does not have. {self.dtype_advice} "
                "to booleans, integers, float16, float32, float64, complex64 or complex128."
            ) from None
        return ShapedArray([UNKNOWN if size is None else size for size in operand.shape], dtype)


def _is_fixed(leaf: object, kinds: tuple[type, ...]) -> bool:
    return isinstance(leaf, (str, *kinds))


def _wants_values(error: TypeError) -> bool:
    """Whether `error` came of using a traced number as a plain one.

    As a static argument of `jit` or as a key of a dict, it fails because it cannot be hashed.
    """
    return isinstance(error, ConcretizationError) or "hashable" in str(error)


def private_function(name: str, otherwise: object) -> Callable[..., Any]:
    """The function "module:attribute", which a framework has not promised to keep.

    If it is gone, this gives one that always answers `otherwise`.
    """
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return lambda *arguments: otherwise
