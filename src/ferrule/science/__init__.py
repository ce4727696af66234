"""Routines of science with every transformation, written on Ferrule's public names alone."""

import importlib as _importlib
from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING

from ferrule.science.advection import superbee_flux
from ferrule.science.spiking import lif

if TYPE_CHECKING:
    from ferrule.science import fenics

__all__ = ["fenics", "lif", "superbee_flux"]


def __getattr__(name: str) -> _ModuleType:
    if name == "fenics":
        return _importlib.import_module("ferrule.science.fenics")
    raise AttributeError(f"module 'ferrule.science' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
