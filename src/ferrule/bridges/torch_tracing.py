"""Keeping Dynamo, the first stage of `torch.compile`, out of Ferrule's Python.

Dynamo records a bridged function as one call. The later stages run that call on tensors that have
no values, and so find the operators in `torch_operator`.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")

# Dynamo guards a string by its value, and a function only by its code, which closures share.
_functions: weakref.WeakValueDictionary[str, Callable[..., object]] = weakref.WeakValueDictionary()
_numbers = itertools.count()
# A recorded call cannot take or give None, so an empty tree with this key stands in.
_NONE = "ferrule's None"
_disabled: list[Callable[..., Any]] = []  # `_call` with Dynamo off, once that is needed


def register_function(call: Callable[..., object]) -> str:
    key = str(next(_numbers))
    _functions[key] = call
    return key


def record_call(key: str, args: object, kwargs: object) -> Any:
    """Dynamo traces this, and no further."""
    return _shown(torch._dynamo.nonstrict_trace(_recorded)(key, _hidden((args, kwargs))))


def _recorded(key: str, arguments: object) -> Any:
    return _hidden(without_dynamo(_functions[key], *_map(_specialised, _shown(arguments))))


def _map(f: Callable[[Any], object], tree: object, **options: Any) -> Any:
    """Only `torch.compile` needs this private name."""
    return torch.utils._pytree.tree_map(f, tree, **options)


def _hidden(tree: object) -> Any:
    return _map(lambda leaf: {_NONE: ()} if leaf is None else leaf, tree)


def _shown(tree: object) -> Any:
    return _map(lambda leaf: None if _is_hidden(leaf) else leaf, tree, is_leaf=_is_hidden)


def _is_hidden(node: object) -> bool:
    return isinstance(node, dict) and _NONE in node


def _specialised(leaf: object) -> Any:
    if isinstance(leaf, torch.SymInt):
        return int(leaf)
    return float(leaf) if isinstance(leaf, torch.SymFloat) else leaf


def without_dynamo(call: Callable[..., T], *arguments: object) -> T:
    """Where Dynamo has given up on a caller, it still tries each function that is called."""
    if "torch._dynamo" not in sys.modules:  # it takes seconds to import
        return call(*arguments)
    if not _disabled:
        _disabled.append(torch.compiler.disable(_call))
    return _disabled[0](call, *arguments)


def _call(call: Callable[..., T], *arguments: object) -> T:
    return call(*arguments)
