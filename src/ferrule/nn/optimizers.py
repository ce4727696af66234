"""Adam, on any tree of parameters, as pure functions that can run inside a compiled loop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

from ferrule import numpy as xp
from ferrule import tree_util
from ferrule.core.array import Array
from ferrule.core.source import located

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class Adam:
    """Gradient descent, scaled by running means of the gradient and of its square.

    The state is nested dicts, so `save_parameters` can store it too. For float16 parameters it
    is float32, and also holds the part of each step that rounding them has left over.
    """

    learning_rate: float | Array = 1e-3
    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-8

    def __post_init__(self) -> None:
        if not (0 <= self.b1 < 1 and 0 <= self.b2 < 1):
            raise ValueError(
                located(f"Adam's b1 and b2 are {self.b1} and {self.b2}. Keep them in [0, 1).")
            )

    def init(self, parameters: object) -> dict[str, Any]:
        """The state before the first step."""
        mean = tree_util.tree_map(lambda x: xp.zeros_like(_widened(x)), parameters)
        square = tree_util.tree_map(xp.real, mean)
        state = {"steps": xp.zeros((), int), "mean": mean, "square": square}
        if any(map(_is_half, tree_util.tree_leaves(parameters))):
            state["remainder"] = mean
        return state

    def step(
        self, parameters: Tree, gradients: Tree, state: dict[str, Any]
    ) -> tuple[Tree, dict[str, Any]]:
        """The next parameters, and the next state."""
        b1, b2, steps = self.b1, self.b2, state["steps"] + 1
        gradients = tree_util.tree_map(_widened, gradients)
        mean = tree_util.tree_map(lambda m, g: b1 * m + (1 - b1) * g, state["mean"], gradients)
        square = tree_util.tree_map(
            lambda v, g: b2 * v + (1 - b2) * xp.abs(g) ** 2, state["square"], gradients
        )
        # Both means start at zero, and these factors undo that bias.
        rate, scale = self.learning_rate / (1 - b1**steps), 1 / (1 - b2**steps)

        def moved(x: Array, m: Array, v: Array) -> Array:
            size = xp.sqrt(v * scale.astype(v.dtype)) + self.eps
            return x - rate.astype(v.dtype) * xp.conj(m) / size

        exact = parameters
        if "remainder" in state:
            exact = tree_util.tree_map(xp.add, parameters, state["remainder"])
        exact = tree_util.tree_map(moved, exact, mean, square)
        after = tree_util.tree_map(_rounded_like, exact, parameters)
        following = {"steps": steps, "mean": mean, "square": square}
        if "remainder" in state:
            following["remainder"] = tree_util.tree_map(xp.subtract, exact, after)
        return after, following


def _is_half(x: Array) -> bool:
    return xp.result_type(x) == "float16"


def _widened(x: Array) -> Array:
    """In float16, `eps` and the square of an ordinary gradient would be zero."""
    return xp.astype(x, "float32") if _is_half(x) else x


def _rounded_like(x: Array, like: Array) -> Array:
    return x.astype("float16") if _is_half(like) else x
