"""The fallback for a user's derivative rule that cannot be traced, such as one that calls SciPy.

The program calls such a rule on the host, when it has the values that the rule asks for.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NoReturn, TypeVar

from ferrule.core.errors import ConcretizationError
from ferrule.core.primitive import Primitive
from ferrule.core.source import located

T = TypeVar("T")


def traced_or_on_host(traced: Callable[[], T], on_host: Callable[[str], T]) -> T:
    """`traced()`; or, if that asks for the value of a tracer, `on_host` of the reason."""
    try:
        return traced()
    except Exception as error:
        if not _asked_for_a_value(error):
            raise
        reason = str(error)
    return on_host(reason)


def _asked_for_a_value(error: BaseException | None) -> bool:
    """Libraries wrap a `ConcretizationError` in errors of their own."""
    while error is not None and not isinstance(error, ConcretizationError):
        error = error.__cause__ or error.__context__
    return error is not None


def host_pass(rule_of: Primitive, part: str, impl: Callable[..., object], reason: str) -> Primitive:
    """A primitive that runs `impl`, a part of a rule. Its parameter `types` gives its results'."""
    primitive = Primitive(f"{rule_of.name}_{part}", multiple_results=True)
    primitive.def_impl(impl)
    primitive.def_abstract_eval(lambda *operands, types, **others: types)
    primitive.def_jvp(functools.partial(_refuse, rule_of.name, reason), symbolic_zeros=True)
    return primitive


def _refuse(name: str, reason: str, /, *arguments: object, **params: object) -> NoReturn:
    raise NotImplementedError(
        located(
            f"a second derivative (hessian, or grad or jvp of grad) needs a rule that the "
            f"primitive {name} does not have: its derivative rule is not made of differentiable "
            f"operations. Write it with ferrule.numpy, or with primitives that have def_jvp or "
            f"def_vjp. It could not be traced because of {reason}"
        )
    )
