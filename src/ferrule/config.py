"""`config.update`, for programs written for JAX. Ferrule itself has no global switches.

A setting is accepted if it asks for what Ferrule does anyway. Any other says what to do instead.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from ferrule.core.source import located

__all__ = ["read", "update"]

_Value: TypeAlias = bool | str | None


class _Setting(NamedTuple):
    accepted: tuple[_Value, ...]  # the first is the value that reading gives
    otherwise: str


_PLATFORM = _Setting(
    ("cpu", None, ""), 'Remove this line. Code runs on the CPU, unless jit is given backend="xla".'
)
_SETTINGS = {
    "jax_enable_x64": _Setting(
        (True,),
        "Dtypes follow NumPy, so 64 bits are always on. Remove this line, and for single "
        "precision pass dtype=float32 where arrays are made.",
    ),
    "jax_platform_name": _PLATFORM,
    "jax_platforms": _PLATFORM,
    "jax_disable_jit": _Setting((False,), "Use `with ferrule.disable_jit():` instead."),
    "jax_debug_nans": _Setting((False,), "Use interpreters.find_by_value(f, [nan]) instead."),
    "jax_debug_infs": _Setting((False,), "Use interpreters.find_by_value(f, [inf, -inf]) instead."),
    "jax_default_matmul_precision": _Setting(
        ("highest", "float32", "high", "tensorfloat32", "default", "bfloat16", None),
        "Products use the full precision of their dtype, unless they are given precision=.",
    ),
    "jax_numpy_rank_promotion": _Setting(("allow",), "Broadcasting always follows NumPy."),
    "jax_numpy_dtype_promotion": _Setting(("standard",), "Promotion always follows NumPy."),
    "jax_threefry_partitionable": _Setting((True, False), "Give True or False."),
}


def _setting(name: str, error: type[Exception]) -> _Setting:
    if name not in _SETTINGS:
        raise error(
            located(
                f"Ferrule has no setting {name!r}. Remove this line; those that it knows are "
                f"{', '.join(_SETTINGS)}."
            )
        )
    return _SETTINGS[name]


def update(name: str, val: object) -> None:
    """Do nothing if Ferrule already behaves as this setting of JAX asks; otherwise raise."""
    setting = _setting(name, ValueError)
    if val not in setting.accepted:
        raise ValueError(located(f"{name} cannot be {val!r}. {setting.otherwise}"))


def read(name: str) -> _Value:
    """The value of a setting of JAX that describes Ferrule. It is also an attribute here."""
    return _setting(name, ValueError).accepted[0]


def __getattr__(name: str) -> _Value:
    return _setting("jax_enable_x64" if name == "x64_enabled" else name, AttributeError).accepted[0]
