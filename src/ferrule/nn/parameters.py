"""`parametrized`: functions that ask for their parameters and random keys where they use them.

Every request is a marker, and so is the start and end of each call. An interpreter answers them,
which is why they work at any depth of `jit`, loops and branches.
"""

from __future__ import annotations

import functools
import hashlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule import Array, Primitive, ShapedArray, eval_shape, random, tree_util
from ferrule import numpy as xp
from ferrule.errors import EscapedTracerError, located
from ferrule.extend import Interpreter, Marker, Size, Source, current_source
from ferrule.nn.naming import Names, Path
from ferrule.typing import ArrayLike

Initializer: TypeAlias = Callable[[Array, tuple[int, ...]], ArrayLike]

_call_p = Marker("parametrized")
_parameter_p = Marker("parameter")
_random_key_p = Marker("random_key", per_example=True)


class parametrized:
    """Decorates a function that calls `parameter`, `random_key` or other such functions.

    Its parameters are filed under `name`, by default the function's own, in those of its first
    caller. However often it is called, it has one set of them.
    """

    _named = False
    _made_at: Source | None = None

    def __init__(self, fun: Callable[..., Any], name: str | None = None) -> None:
        if not callable(fun):
            raise TypeError(located(f"parametrized takes a function, not {fun!r:.60}."))
        functools.update_wrapper(self, fun, updated=())
        self._function = fun
        own = getattr(fun, "__name__", type(fun).__name__).strip("<>")
        self.name = own if name is None else _checked_name(name)
        self._named = self.name != own
        self._made_at = current_source() if _call_p.heard else None

    def __repr__(self) -> str:
        return f"parametrized({self.name})"

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        _require_listener(_call_p, f"{self.name}()")
        _call_p.mark(owner=self)
        try:
            return self._function(*args, **kwargs)
        finally:
            _call_p.mark(owner=None)

    def init_parameters(
        self, /, *args: object, key: ArrayLike | None = None, **kwargs: object
    ) -> dict[str, Any]:
        """New parameters for arguments of these shapes, as nested dicts. Nothing else is run."""
        if key is None:
            raise ValueError(located("init_parameters needs key=ferrule.random.key(seed)."))
        finder = _Finder(self, random.key(0))

        def find() -> None:
            # Closed over, the arguments outlive the run, so that an init may read them.
            positional, named = tree_util.tree_map(_as_argument, (args, kwargs))
            finder.run(functools.partial(self._function, *positional, **named))

        eval_shape(find)
        finder.names.finish()
        parameters: dict[str, Any] = {}
        for path, request in finder.requests.items():
            folder = functools.reduce(lambda d, name: d.setdefault(name, {}), path[:-1], parameters)
            folder[path[-1]] = _drawn("/".join(path), request, key)
        return parameters

    def apply(
        self,
        parameters: Mapping[str, object],
        /,
        *args: object,
        key: ArrayLike | None = None,
        **kwargs: object,
    ) -> Any:
        """Call the function with these `parameters`. It needs a `key` if it calls `random_key`."""
        if not isinstance(parameters, Mapping):
            raise TypeError(
                located(
                    f"{self.name}.apply takes the parameters first, not {parameters!r:.60}. "
                    "Make them with init_parameters."
                )
            )
        supplier = _Supplier(self, key, parameters)
        result = supplier.run(self._function, *args, **kwargs).result
        supplier.names.finish()
        return result


def parameter(name: str, shape: Size | Sequence[Size], init: Initializer) -> Array:
    """The parameter `name` of the enclosing function, which starts as `init(key, shape)`."""
    _require_listener(_parameter_p, f"parameter({name!r})")
    sizes = _checked_shape(name, shape)
    try:
        made = eval_shape(lambda: xp.asarray(init(random.key(0), sizes)))
    except TypeError as error:
        raise TypeError(
            located(
                f"the parameter {name!r} needs a function init(key, shape), such as "
                f"nn.initializers.zeros, but calling its own that way failed: {error}"
            )
        ) from error
    if made.shape != sizes:
        raise ValueError(
            located(
                f"the parameter {name!r} has shape {sizes}, but its init gives {made.shape}. "
                "Return an array of the shape that init is given."
            )
        )
    return _parameter_p.mark(xp.zeros(sizes, made.dtype), name=_checked_name(name), init=init)[0]


def random_key() -> Array:
    """A key that differs from every other: in each call, loop step and example of a `vmap`."""
    _require_listener(_random_key_p, "random_key()")
    return _random_key_p.mark(xp.zeros(2, np.uint32))[0]


def _drawn(name: str, request: _Request, key: ArrayLike) -> Array:
    # A key from the path keeps each parameter's draw when others are added.
    digest = hashlib.blake2b(name.encode(), digest_size=8).digest()
    try:
        value = request.init(random.fold_in(key, int.from_bytes(digest)), request.shape)
        return xp.asarray(value, request.dtype)
    except EscapedTracerError as error:
        raise TypeError(
            located(
                f"the init of the parameter {name!r} reads a value that the function computes, "
                "but runs apart from it. Let it use only its key, its shape and constants."
            )
        ) from error


def _as_argument(leaf: object) -> object:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        return xp.asarray(leaf)
    return xp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, ShapedArray) else leaf


def _require_listener(marker: Marker, what: str) -> None:
    if not marker.heard:
        raise RuntimeError(
            located(
                f"{what} was called with no parameters or key to draw on. Call the outermost "
                "parametrized function f as f.apply(parameters, *args, key=key)."
            )
        )


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not name or "/" in name:
        raise ValueError(located(f'{name!r:.60} cannot name parameters. Use a string with no "/".'))
    return name


def _checked_shape(name: str, shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) or np.ndim(shape) else [shape]
    if not all(hasattr(size, "__index__") and operator.index(size) >= 0 for size in sizes):
        raise ValueError(
            located(
                f"the parameter {name!r} cannot have shape {shape!r}. Give whole numbers from 0."
            )
        )
    return tuple(map(operator.index, sizes))


class _Request(NamedTuple):
    shape: tuple[Any, ...]
    dtype: np.dtype[Any]
    init: Initializer


class _Finder(Interpreter):
    """Serves one call: names each parameter that is asked for, and deals out keys."""

    name = "parametrized"
    check_types = False
    accepts_padding = True
    markers = (_call_p, _parameter_p, _random_key_p)

    def __init__(
        self, root: parametrized, key: ArrayLike | None, stored: Mapping[str, object] | None = None
    ) -> None:
        self.root, self.key, self.stored = root, key, stored
        self.callers = [root]
        self.names = Names(root, stored)
        self.requests: dict[Path, _Request] = {}

    def apply(self, primitive: Primitive, operands: list[Array], params: dict[str, Any]) -> Any:
        if primitive is _call_p:
            owner = params["owner"]
            self.callers = self.callers[:-1] if owner is None else [*self.callers, owner]
            return []
        if primitive is _parameter_p:
            path, like = self.names.path(self.callers, params["name"]), operands[0]
            self._record(path, _Request(like.shape, like.dtype, params["init"]))
            return [self.value(path, like)]
        if primitive is _random_key_p:
            return [self._keys(operands[0].shape[:-1])]
        return super().apply(primitive, operands, params)

    def value(self, path: Path, like: Array) -> Array:
        return like

    def _record(self, path: Path, request: _Request) -> None:
        first, name = self.requests.setdefault(path, request), "/".join(path)
        if (first.shape, first.dtype) != (request.shape, request.dtype):
            raise ValueError(
                located(
                    f"the parameter {name!r} is asked for with shape {first.shape} "
                    f"({first.dtype}) and then {request.shape} ({request.dtype}). A function "
                    "shares its parameters between calls: make a second one for a second set."
                )
            )

    def _keys(self, batch: tuple[Size, ...]) -> Array:
        if self.key is None:
            raise ValueError(
                located(
                    f"random_key() is called, but {self.root.name}.apply was given no key. "
                    "Pass key=ferrule.random.key(seed)."
                )
            )
        drawn = self.state.get("keys drawn", 0)
        self.state["keys drawn"] = drawn + 1
        key = random.fold_in(self.key, drawn)
        return random.split(key, batch) if batch else key


class _Supplier(_Finder):
    def value(self, path: Path, like: Array) -> Array:
        found: Any = self.stored
        name, fix = "/".join(path), "Make them with init_parameters, for arguments of these shapes."
        for step in path:
            found = found.get(step) if isinstance(found, Mapping) else None
        if found is None or isinstance(found, Mapping):
            raise MissingParameterError(located(f"the parameters have no {name!r}. {fix}"))
        array = xp.asarray(found)
        if array.shape != like.shape or not np.can_cast(array.dtype, like.dtype, "same_kind"):
            raise ValueError(
                located(
                    f"the parameter {name!r} must have shape {like.shape} and dtype {like.dtype}, "
                    f"but has {array.shape} and {array.dtype}. {fix}"
                )
            )
        return array.astype(like.dtype)


class MissingParameterError(KeyError, ValueError):
    """A function asked for a parameter that it was not given."""

    __str__ = ValueError.__str__
