"""Fortran's derived types: their default values, and copies of their allocatable components."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ferrule.frontends.llvm import access, descriptors
from ferrule.frontends.llvm.descriptors import ALLOCATABLE, ATTRIBUTE, AXES, AXIS, Described
from ferrule.frontends.llvm.graph import INDEX, UnreadableError
from ferrule.frontends.llvm.machine import Machine
from ferrule.frontends.llvm.syntax import POINTER
from ferrule.frontends.llvm.values import NULL, Pointer, Value, moved

# Offsets in flang 19's description of a derived type, and in that of one of its components.
_COMPONENTS, _COMPONENT_BYTES, _HAS_NO_FINAL = 232, 256, 431
_GENRE, _OFFSET, _DERIVED, _INITIAL = 24, 32, 56, 248
# Genres of component. Those above these two are allocated.
_DATA, _POINTER = 1, 2
_STRUCT = 42  # the type code in a descriptor


class _Component(NamedTuple):
    """`type` describes its derived type, if any, and `initial` points to its default value."""

    genre: int
    category: int
    kind: int
    rank: int
    offset: int
    type: Value
    initial: Value

    @property
    def has_default(self) -> bool:
        return isinstance(self.initial, Pointer) and self.initial.block is not None


def _components(m: Machine, type: Value) -> list[_Component]:
    if type == NULL:
        return []
    if not isinstance(type, Pointer):
        raise UnreadableError("the type of an array depends on values. Use one for each type")
    table = descriptors.read(m, moved(type, _COMPONENTS))
    count = descriptors.constant(table.extents[0], "a type")
    if count and table.length != _COMPONENT_BYTES:
        raise UnreadableError("this flang's derived types cannot be read. Use flang 19")
    fields: list[tuple[Any, int]] = [(access.BYTE, _GENRE + n) for n in range(4)]
    fields += (INDEX, _OFFSET), (POINTER, _DERIVED), (INDEX, _INITIAL)
    return [
        _Component(*(access.load_scalar(m, table.at([n]), *field) for field in fields))
        for n in range(count)
    ]


def _holds(m: Machine, type: Value, test: Callable[[_Component], bool]) -> bool:
    """Whether a component passes `test`, at any depth inside a variable's own memory."""
    return any(
        test(x) or (x.genre == _DATA and _holds(m, x.type, test)) for x in _components(m, type)
    )


def type_of(array: Described, descriptor: Value) -> Value:
    """The description of its derived type, which follows the axes; else a null pointer."""
    if array.code != _STRUCT:
        return NULL
    return access.load_scalar(array.m, descriptor, POINTER, AXES + AXIS * len(array.extents))


def require_no_final(array: Described, descriptor: Value) -> None:
    """The run-time library would call it, so it is not in the code that is read."""
    type = type_of(array, descriptor)
    if _components(array.m, type) and not access.load_scalar(
        array.m, type, access.BYTE, _HAS_NO_FINAL
    ):
        raise UnreadableError("a final procedure cannot be read. Call it as a plain subroutine")


def set_defaults(array: Described, type: Value) -> None:
    """Give each element its default values, and leave its arrays unallocated."""
    if _holds(array.m, type, _needs_setting):
        descriptors.each(array.m, array.extents, lambda at: _set(array.m, array.at(at), type))


def _needs_setting(x: _Component) -> bool:
    return x.genre != _DATA or x.has_default


def _set(m: Machine, address: Value, type: Value) -> None:
    for x in _components(m, type):
        member = moved(address, x.offset)
        if x.genre != _DATA and x.category in (0, 1):
            code = descriptors.REALS[x.kind == 8] if x.category else 6 + x.kind.bit_length()
            descriptors.write(member, Described(m, NULL, x.kind, code, *[[0] * x.rank] * 3))
            attribute = ALLOCATABLE if x.genre > _POINTER else 1
            access.store_scalar(m, member, access.BYTE, attribute, ATTRIBUTE)
        elif x.genre == _DATA and x.has_default:
            access.copy(m, member, x.initial, x.initial.block.size)
        elif x.genre != _DATA or (x.rank and _holds(m, x.type, _needs_setting)):
            raise UnreadableError("this derived type's default values cannot be read. Set them")
        else:
            _set(m, member, x.type)


def copy_components(array: Described, type: Value) -> None:
    """After its bytes were copied, give each element allocatable components of its own."""
    if _holds(array.m, type, _is_allocatable):
        descriptors.each(array.m, array.extents, lambda at: _copy(array.m, array.at(at), type))


def _is_allocatable(x: _Component) -> bool:
    return x.genre > _POINTER


def _copy(m: Machine, address: Value, type: Value) -> None:
    for x in _components(m, type):
        member = moved(address, x.offset)
        if _is_allocatable(x) and x.type == NULL:
            _copy_array(descriptors.read(m, member), member)
        elif x.genre == _DATA and not x.rank:
            _copy(m, member, x.type)
        elif _is_allocatable(x) or (x.genre == _DATA and _holds(m, x.type, _is_allocatable)):
            raise UnreadableError("this derived type cannot be copied. Assign each component")


def _copy_array(old: Described, descriptor: Value) -> None:
    def copy() -> None:
        new = descriptors.new(old, old.extents)._replace(lower=old.lower)
        descriptors.assign_elements(new, old)
        descriptors.write(descriptor, new)

    old.m.choose(old.is_allocated, copy, lambda: None)
