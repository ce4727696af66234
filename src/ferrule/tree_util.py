"""Trees of arrays: nested tuples, lists, dicts and registered classes, under JAX's names.

None is a tree with no leaves, and a dict's leaves come in the order of its sorted keys. optree
does the work; classes are registered in a namespace of our own, so other users of it see none.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import optree

from ferrule.core.nesting import MOST_TREE_LEVELS, this_thread, too_deep
from ferrule.core.source import located
from ferrule.system.loading import give_way_to_forks, waiting_forks

__all__ = [
    "DictKey",
    "FlattenedIndexKey",
    "GetAttrKey",
    "Partial",
    "PyTreeDef",
    "SequenceKey",
    "keystr",
    "register_dataclass",
    "register_pytree_node",
    "register_pytree_node_class",
    "register_pytree_with_keys",
    "register_pytree_with_keys_class",
    "register_static",
    "tree_all",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_leaves_with_path",
    "tree_map",
    "tree_map_with_path",
    "tree_reduce",
    "tree_structure",
    "tree_transpose",
    "tree_unflatten",
]

_NAMESPACE = "ferrule"
_NO_INITIALIZER = object()

PyTreeDef: TypeAlias = optree.PyTreeSpec
IsLeaf: TypeAlias = Callable[[Any], bool] | None
KeyPath: TypeAlias = tuple[Any, ...]  # a registered class may choose its own keys
Class = TypeVar("Class", bound=type)


def tree_flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], PyTreeDef]:
    """The leaves of `tree`, and the structure that puts them back."""
    if this_thread.tree_levels < MOST_TREE_LEVELS:
        _require_shallow(tree, is_leaf)
    if waiting_forks:
        give_way_to_forks()
    try:
        return optree.tree_flatten(tree, is_leaf, namespace=_NAMESPACE)
    except RecursionError as error:
        if "flattening" in str(error):
            raise _too_deep() from None
        raise


def _require_shallow(tree: object, is_leaf: IsLeaf) -> None:
    """optree's own limit comes too late for a small stack."""
    pending: list[tuple[Any, int]] = [(tree, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > this_thread.tree_levels:
            raise _too_deep()
        if not optree.tree_is_leaf(node, is_leaf, namespace=_NAMESPACE):
            children = optree.tree_flatten_one_level(node, namespace=_NAMESPACE)[0]
            pending += [(child, depth + 1) for child in children]


def _too_deep() -> RecursionError:
    advice = "Check that none contains itself, and keep a long chain in one list."
    return too_deep("the containers of a tree", this_thread.tree_levels, MOST_TREE_LEVELS, advice)


def is_container(value: Any) -> bool:
    return not optree.tree_is_leaf(value, namespace=_NAMESPACE)


def tree_unflatten(treedef: PyTreeDef, leaves: Iterable[object]) -> Any:
    """The tree with this structure and these leaves."""
    _ = this_thread.exit_guard  # a thread must have one before it enters optree
    return treedef.unflatten(leaves)


def tree_leaves(tree: object, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves of `tree`, depth first."""
    return tree_flatten(tree, is_leaf)[0]


def tree_structure(tree: object, is_leaf: IsLeaf = None) -> PyTreeDef:
    """`tree` without its leaves."""
    return tree_flatten(tree, is_leaf)[1]


def tree_map(f: Callable[..., Any], tree: object, *rest: object, is_leaf: IsLeaf = None) -> Any:
    """`tree` with `f` applied to each leaf, and to what lies in its place in each of `rest`.

    >>> import ferrule
    >>> ferrule.tree.map(lambda a, b: a + b, {"u": 1, "v": [2, 3]}, {"u": 10, "v": [20, 30]})
    {'u': 11, 'v': [22, 33]}
    """
    leaves, treedef = tree_flatten(tree, is_leaf)
    return treedef.unflatten(map(f, leaves, *(_matching(treedef, other) for other in rest)))


def _matching(treedef: PyTreeDef, tree: Any) -> list[Any]:
    try:
        return treedef.flatten_up_to(tree)
    except ValueError:
        raise ValueError(
            located(
                f"the trees {format_structure(treedef)} and "
                f"{format_structure(tree_structure(tree))} do not match. "
                "Give them the same containers, lengths and keys."
            )
        ) from None


def tree_reduce(
    function: Callable[[Any, Any], Any],
    tree: object,
    initializer: object = _NO_INITIALIZER,
    is_leaf: IsLeaf = None,
) -> Any:
    """`functools.reduce` over the leaves."""
    start = () if initializer is _NO_INITIALIZER else (initializer,)
    return functools.reduce(function, tree_leaves(tree, is_leaf), *start)


def tree_all(tree: object, *, is_leaf: IsLeaf = None) -> bool:
    """Whether every leaf is true."""
    return all(tree_leaves(tree, is_leaf))


def tree_transpose(
    outer_treedef: PyTreeDef, inner_treedef: PyTreeDef | None, pytree_to_transpose: object
) -> Any:
    """Turn an outer tree of inner trees into an inner tree of outer trees."""
    subtrees = _matching(outer_treedef, pytree_to_transpose)
    if inner_treedef is None:
        inner_treedef = tree_structure(subtrees[0])
    rows = [_matching(inner_treedef, subtree) for subtree in subtrees]
    return inner_treedef.unflatten(
        outer_treedef.unflatten(row[column] for row in rows)
        for column in range(inner_treedef.num_leaves)
    )


def format_structure(treedef: PyTreeDef) -> str:
    """A structure as it reads in an error, with a star for each leaf."""
    text = str(treedef).removeprefix("PyTreeSpec(").removesuffix(")")
    return text.removesuffix(f", namespace={_NAMESPACE!r}")


# --- Paths to leaves


@dataclasses.dataclass(frozen=True)
class SequenceKey:
    """A step into a tuple or a list."""

    idx: int

    def __str__(self) -> str:
        return f"[{self.idx}]"


@dataclasses.dataclass(frozen=True)
class DictKey:
    """A step into a dict."""

    key: Hashable

    def __str__(self) -> str:
        return f"[{self.key!r}]"


@dataclasses.dataclass(frozen=True)
class GetAttrKey:
    """A step into a named tuple or a dataclass."""

    name: str

    def __str__(self) -> str:
        return f".{self.name}"


@dataclasses.dataclass(frozen=True)
class FlattenedIndexKey:
    """A step into a class that was registered without keys."""

    key: int

    def __str__(self) -> str:
        return f"[<flat index {self.key}>]"


def _key(step: optree.PyTreeEntry) -> Any:
    if step.kind == optree.PyTreeKind.CUSTOM:
        return FlattenedIndexKey(step.entry) if isinstance(step.entry, int) else step.entry
    if isinstance(step, (optree.NamedTupleEntry, optree.StructSequenceEntry)):
        return GetAttrKey(step.field)
    return DictKey(step.entry) if isinstance(step, optree.MappingEntry) else SequenceKey(step.entry)


def leaf_paths(treedef: PyTreeDef) -> list[KeyPath]:
    return [tuple(map(_key, accessor)) for accessor in treedef.accessors()]


def keystr(keys: KeyPath, *, simple: bool = False, separator: str = "") -> str:
    """A path as text, such as `['layers'][0].bias`; with `simple`, the bare keys."""
    bare = simple and all(map(dataclasses.is_dataclass, keys))
    return separator.join(str(dataclasses.astuple(key)[0] if bare else key) for key in keys)


def tree_flatten_with_path(
    tree: object, is_leaf: IsLeaf = None
) -> tuple[list[tuple[KeyPath, Any]], PyTreeDef]:
    """As `tree_flatten`, with each leaf paired with its path."""
    leaves, treedef = tree_flatten(tree, is_leaf)
    return list(zip(leaf_paths(treedef), leaves, strict=True)), treedef


def tree_leaves_with_path(tree: object, is_leaf: IsLeaf = None) -> list[tuple[KeyPath, Any]]:
    """As `tree_leaves`, with each leaf paired with its path."""
    return tree_flatten_with_path(tree, is_leaf)[0]


def tree_map_with_path(
    f: Callable[..., Any], tree: object, *rest: object, is_leaf: IsLeaf = None
) -> Any:
    """As `tree_map`, with the leaf's path as the first argument of `f`."""
    leaves, treedef = tree_flatten(tree, is_leaf)
    others = (_matching(treedef, other) for other in rest)
    return treedef.unflatten(map(f, leaf_paths(treedef), leaves, *others))


# --- Registering classes


def register_pytree_node(
    nodetype: type, flatten_func: Callable[[Any], Any], unflatten_func: Callable[[Any, Any], Any]
) -> None:
    """Make a class a container.

    `flatten_func(node)` gives `(children, static)`, and `unflatten_func(static, children)` a node.
    """
    with warnings.catch_warnings():
        # optree warns that a named tuple was a container already, but replacing that is the aim.
        warnings.filterwarnings("ignore", "PyTree type .* already registered", UserWarning)
        try:
            optree.register_pytree_node(
                nodetype,
                flatten_func,
                unflatten_func,
                path_entry_type=optree.FlattenedEntry,
                namespace=_NAMESPACE,
            )
        except ValueError:
            raise ValueError(
                located(f"{nodetype.__name__} is a container already. Register a class only once.")
            ) from None


def register_pytree_with_keys(
    nodetype: type,
    flatten_with_keys: Callable[[Any], Any],
    unflatten_func: Callable[[Any, Any], Any],
    flatten_func: Callable[[Any], Any] | None = None,
) -> None:
    """As `register_pytree_node`, with each child given as `(key, child)`.

    `flatten_func` must agree with `flatten_with_keys`, and so is never needed.
    """

    def flatten(node: object) -> tuple[list[Any], Any, list[Any]]:
        children, static = flatten_with_keys(node)
        pairs = list(children)
        return [child for _, child in pairs], static, [key for key, _ in pairs]

    register_pytree_node(nodetype, flatten, unflatten_func)


def register_pytree_node_class(cls: Class) -> Class:
    """Register a class by its methods `tree_flatten` and `tree_unflatten`."""
    node: Any = cls
    register_pytree_node(cls, lambda instance: instance.tree_flatten(), node.tree_unflatten)
    return cls


def register_pytree_with_keys_class(cls: Class) -> Class:
    """Register a class by its methods `tree_flatten_with_keys` and `tree_unflatten`."""
    node: Any = cls
    register_pytree_with_keys(cls, node.tree_flatten_with_keys, node.tree_unflatten)
    return cls


def register_static(cls: Class) -> Class:
    """Make a hashable class a tree with no leaves, so that transformations pass it untouched."""
    register_pytree_node(cls, lambda node: ((), node), lambda node, children: node)
    return cls


def register_dataclass(
    nodetype: Class,
    data_fields: Sequence[str] | None = None,
    meta_fields: Sequence[str] | None = None,
    drop_fields: Sequence[str] = (),
) -> Class:
    """Register a dataclass. By default a field is a child unless its metadata says `static`."""
    if data_fields is None and meta_fields is None:
        fields = [f for f in dataclasses.fields(nodetype) if f.init and f.name not in drop_fields]
        data_fields = [field.name for field in fields if not field.metadata.get("static")]
        meta_fields = [field.name for field in fields if field.metadata.get("static")]
    if data_fields is None or meta_fields is None:
        raise TypeError(located("register_dataclass needs both lists of fields, or neither."))
    data, meta = tuple(data_fields), tuple(meta_fields)
    if dataclasses.is_dataclass(nodetype):
        declared = {field.name for field in dataclasses.fields(nodetype) if field.init}
        if unmatched := ((declared - set(drop_fields)) ^ {*data, *meta}) | ({*data} & {*meta}):
            raise ValueError(
                located(
                    f"data_fields and meta_fields disagree with {nodetype.__name__} about "
                    f"{sorted(unmatched)}. List each of its fields in one of the two."
                )
            )

    def flatten(node: object) -> tuple[list[Any], Any]:
        children = [(GetAttrKey(name), getattr(node, name)) for name in data]
        return children, tuple(getattr(node, name) for name in meta)

    def unflatten(static: tuple[object, ...], children: Iterable[object]) -> object:
        return nodetype(**dict(zip(meta + data, (*static, *children), strict=True)))

    register_pytree_with_keys(nodetype, flatten, unflatten)
    return nodetype


class Partial(functools.partial[Any]):
    """`functools.partial` as a tree, whose leaves are those of the bound arguments."""

    def __new__(cls, func: Callable[..., Any], /, *args: object, **kwargs: object) -> Partial:
        # Left alone, functools would merge an inner partial's arguments and so make them leaves.
        inner = _Unmerged(func) if isinstance(func, functools.partial) else func
        return super().__new__(cls, inner, *args, **kwargs)


@dataclasses.dataclass(frozen=True)
class _Unmerged:
    function: Callable[..., Any]

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.function(*args, **kwargs)


register_pytree_node(
    Partial,
    lambda partial: ((partial.args, partial.keywords), partial.func),
    lambda function, children: Partial(function, *children[0], **children[1]),
)
