"""Keeping Dynamo, the first stage of `torch.compile`, out of Ferrule's Python.

Dynamo records a bridged function as one call. The later stages run that call on tensors that have
no values, and so find the operators in `torch_operator`.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

# Dynamo guards a string by its value, and a function only by its code, which closures share.
_functions: weakref.WeakValueDictionary[str, Callable[..., Any]] = weakref.WeakValueDictionary()
_numbers = itertools.count()
# A recorded call cannot take or give None, so an empty tree with this key stands in.
_NONE = "ferrule's None"


def register_function(call: Callable[..., Any]) -> str:
    key = str(next(_numbers))
    _functions[key] = call
    return key


def record_call(key: str, args: Any, kwargs: Any) -> Any:
    """Dynamo traces this, and no further."""
    return _shown(torch._dynamo.nonstrict_trace(_recorded)(key, _hidden((args, kwargs))))


def _recorded(key: str, arguments: Any) -> Any:
    return _hidden(unseen(_functions[key], *tree_map(_specialised, _shown(arguments))))


def _hidden(tree: Any) -> Any:
    return tree_map(lambda leaf: {_NONE: ()} if leaf is None else leaf, tree)


def _shown(tree: Any) -> Any:
    return tree_map(lambda leaf: None if _is_hidden(leaf) else leaf, tree, is_leaf=_is_hidden)


def _is_hidden(node: Any) -> bool:
    return isinstance(node, dict) and _NONE in node


def _specialised(leaf: Any) -> Any:
    if isinstance(leaf, torch.SymInt):
        return int(leaf)
    return float(leaf) if isinstance(leaf, torch.SymFloat) else leaf


def unseen(call: Callable[..., Any], *arguments: Any) -> Any:
    """Where Dynamo has given up on a caller, it still tries each function that is called."""
    if "torch._dynamo" not in sys.modules:  # it takes seconds to import
        return call(*arguments)
    return _call_unseen(call, *arguments)


@torch._disable_dynamo
def _call_unseen(call: Callable[..., Any], *arguments: Any) -> Any:
    return call(*arguments)
