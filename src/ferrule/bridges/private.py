"""Functions that a framework has not promised to keep."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any


def private(name: str, otherwise: Any) -> Callable[..., Any]:
    """The function "module:attribute". If it is gone, one that always answers `otherwise`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return lambda *arguments: otherwise
