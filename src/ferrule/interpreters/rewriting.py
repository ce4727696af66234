"""`intercept` and `rewrite`: changing what operations do, with a function or with a table."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from ferrule import Array, Primitive
from ferrule.errors import located
from ferrule.extend import Interpreter, Params
from ferrule.interpreters.arguments import call

P = ParamSpec("P")
T = TypeVar("T")
Callback = Callable[[Primitive, list[Array], Params], object]


class _Intercept(Interpreter):
    name = "intercept"

    def __init__(self, callback: Callback) -> None:
        self.callback = callback

    def apply(self, primitive: Primitive, operands: list[Array], params: Params) -> list[Array]:
        given = {"primitive": primitive, "operands": operands, "params": params}
        result = call(self.callback, "the callback of intercept", given, {})
        return result if primitive.multiple_results else [result]


def intercept(f: Callable[P, T], callback: Callback) -> Callable[P, T]:
    """`f`, with `callback(primitive, operands, params)` giving the result of each operation.

    `primitive.bind(*operands, **params)` is the usual result.
    """
    if not callable(callback):
        raise TypeError(
            located(f"intercept needs callback(primitive, operands, params), not {callback!r:.60}.")
        )
    return _Intercept(callback)(f)


class _Rewrite(Interpreter):
    name = "rewrite"

    def __init__(self, rules: Mapping[Primitive, Callable[..., Any]]) -> None:
        self.rules = dict(rules)

    def enters(self, primitive: Primitive) -> bool:
        return primitive not in self.rules

    def apply(self, primitive: Primitive, operands: list[Array], params: Params) -> list[Array]:
        if primitive not in self.rules:
            return super().apply(primitive, operands, params)
        given = {f"x{number}": x for number, x in enumerate(operands)}
        result = call(self.rules[primitive], f"the rule for {primitive.name}", given, params)
        return result if primitive.multiple_results else [result]


def rewrite(f: Callable[P, T], rules: Mapping[Primitive, Callable[..., Any]]) -> Callable[P, T]:
    """`f`, with `rules[primitive](*operands, **params)` in place of each of those primitives.

    A rule must keep the type of the result. What it computes is not rewritten again.
    """
    example = "Write {ferrule.lax.sin_p: rule}."
    if not isinstance(rules, Mapping):
        raise TypeError(located(f"rewrite takes a dict of rules, not {rules!r:.60}. {example}"))
    for primitive, rule in rules.items():
        if not isinstance(primitive, Primitive) or not callable(rule):
            raise TypeError(
                located(
                    f"rewrite maps primitives to functions, not {primitive!r:.60} to "
                    f"{rule!r:.60}. {example}"
                )
            )
    return _Rewrite(rules)(f)
