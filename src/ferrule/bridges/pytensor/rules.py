"""The table from PyTensor's operations to functions of Ferrule's.

It goes by the names of classes, which have stayed the same while their modules moved.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from ferrule.extend import Source

# From the values of a node's inputs to that of its output, or to a list for several.
Translation = Callable[..., Any]
Builder = Callable[[Apply], Translation]

_Function = TypeVar("_Function", bound=Callable[..., Any])

_BUILDERS: dict[str, Builder] = {}
_PACKAGES = ("pytensor", "pymc")


def builder(*names: str) -> Callable[[_Function], _Function]:
    """Registers `build(node)`, which runs when the function is compiled and gives a translation."""

    def register(build: _Function) -> _Function:
        _BUILDERS.update(dict.fromkeys(names, build))
        return build

    return register


def rule(*names: str) -> Callable[[Translation], Translation]:
    """Registers `function(node, *values)`, for an operation that needs no preparation."""

    def register(function: Translation) -> Translation:
        builder(*names)(lambda node: partial(function, node))
        return function

    return register


def class_names(op: Op) -> list[str]:
    """The classes whose rule would be right for `op`, nearest first."""
    names = []
    for cls in type(op).__mro__:
        if cls.__module__.partition(".")[0] in _PACKAGES:
            names.append(cls.__name__)
        elif {"perform", "impl", "make_thunk"} & vars(cls).keys():
            break  # A subclass from elsewhere that computes something of its own.
    return names


def translate(node: Apply) -> Translation:
    for name in class_names(node.op):
        if name in _BUILDERS:
            return _BUILDERS[name](node)
    raise unsupported(node.op, node)


def unsupported(op: Op, node: Apply) -> NotImplementedError:
    name = type(op).__name__
    described = str(op) if name in str(op) else f"{name} ({op})"
    return NotImplementedError(
        f"Ferrule cannot compile the PyTensor operation {described}. Write it with PyTensor's "
        f"dense tensor operations, or compile this function in another mode.{origin(node)}"
    )


def source_of(node: Apply) -> Source | None:
    """The line that made `node`, if PyTensor has kept it."""
    stacks = getattr(node.outputs[0].tag, "trace", None)
    if not stacks or not stacks[0]:
        return None
    file, line, *_ = stacks[0][-1]
    return Source(file, line)


def origin(node: Apply) -> str:
    return f" It comes from {source}." if (source := source_of(node)) else ""
