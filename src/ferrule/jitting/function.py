"""A compiled function, with its cache of traced programs."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import MethodType
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

import numpy as np

from ferrule.arguments import FlatFunction, describe_argument, function_name, require_callable
from ferrule.control import call_p, jit_disabled
from ferrule.control.progress import Bar, bar_for, for_long_loops
from ferrule.core import hooks
from ferrule.core.array import Array, HostArray, as_array, is_weak, strong
from ferrule.core.dims import lengths_in
from ferrule.core.nesting import this_thread
from ferrule.core.primitive import bind_all
from ferrule.core.program import Program
from ferrule.core.source import located
from ferrule.core.trace import EAGER, active_trace, calls_run_at_once
from ferrule.core.types import ShapedArray
from ferrule.core.updates import note_uses, unused_updates
from ferrule.jitting.guards import trace_guarded
from ferrule.jitting.history import Compilation, History, Signature
from ferrule.jitting.keys import StaticKeys, structure_key
from ferrule.jitting.runner import contiguous, executable_of
from ferrule.jitting.shapes import match_shapes, parse_shapes
from ferrule.jitting.stages import Chooser, Lowered, Traced
from ferrule.ragged.results import OutTree, ReturningLengths
from ferrule.system.loading import load
from ferrule.transforms.inspection import abstract_inputs
from ferrule.transforms.sized import MOST_REMEMBERED_SIZES, Sizes, sized
from ferrule.transforms.stage import stage
from ferrule.tree_util import tree_flatten

# What a repeated call needs: whether the guards hold, the executable, its captures and sizes, and
# the result's structure unless that is one array. A plain tuple is the quickest to take apart.
_Prepared: TypeAlias = tuple[
    Callable[[], bool],
    Callable[[list[np.ndarray], Sizes], tuple[list[np.ndarray], list[ShapedArray]]],
    list[np.ndarray],
    Sizes,
    OutTree | None,
]

Ready = TypeVar("Ready")
P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")


class Jitted(Generic[P, R]):
    """What `jit` returns."""

    backend = "cpu"

    def __init__(
        self,
        function: Callable[..., Any],
        static: frozenset[int | str],
        shapes: object,
        bar: Bar | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._static, self._shapes = function, static, shapes
        self._bar = bar
        self._patterns = None if shapes is None else parse_shapes(shapes)
        self._traced: dict[Hashable, Traced] = {}
        self._ready: dict[Hashable, _Prepared] = {}  # by exact shapes
        self._latest: tuple[list[Hashable], _Prepared | None] = [], None
        self._static_keys = StaticKeys()
        self._choose: Chooser | None = None
        self._history = History()

    @property
    def compilations(self) -> list[Compilation]:
        """Each trace so far, with its `seconds` and the `reason` that it was needed."""
        return list(self._history.compilations)

    def __repr__(self) -> str:
        return f"jit({function_name(self._function)})"

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name where it has replaced the function, as a decorator does; else by its parts."""
        name = getattr(self, "__qualname__", "")
        module = inspect.getmodule(self._function)
        found = functools.reduce(
            lambda scope, part: getattr(scope, part, None), name.split("."), module
        )
        return (
            name
            if found is self
            else (type(self), (self._function, self._static, self._shapes, self._bar))
        )

    def lower(self, *args: object, **kwargs: object) -> Lowered:
        """Trace for these arguments, which may be `ShapeDtypeStruct`s, without running."""
        flat, static = self._flatten(args, kwargs)
        if any(map(hooks.is_scipy_sparse, flat.leaves)):
            return with_sparse_trees(self.lower, flat)
        traced, sizes = self._trace(flat, static, *abstract_inputs(flat), symbolic=True)
        traced.compilation.log()
        return Lowered(self, flat, traced, sizes)

    def _compile(self, program: Program, sizes: Sizes) -> None:
        executable_of(program)

    def _restricted(self, choose: Chooser) -> Jitted:
        """A function with the same options, which never traces."""
        restricted = type(self)(self._function, self._static, self._shapes)
        restricted._choose = choose
        return restricted

    def _text(self, program: Program, sizes: Sizes, platform: str | None) -> str:
        if platform not in (None, "cpu"):
            raise ValueError(located(f'only XLA compiles for {platform}. Pass jit backend="xla".'))
        return load("ferrule.backends.cpu.compiler").loop_ir_text(program)

    def _call(self, /, *args: object, **kwargs: object) -> Any:
        if jit_disabled.get():
            return self._function(*args, **kwargs)
        key = None
        if active_trace.get() is EAGER:
            # This runs on every call, so it does as little as it can; flat arguments do least.
            tree: Hashable = None
            leaves: Sequence[Any] = args
            if kwargs or self._static:
                leaves, fixed = self._split(args, kwargs)
                tree = len(args), *kwargs, self._static_keys.of(fixed)
            operands, signature = _host_operands(leaves)
            if operands is None:
                leaves, in_tree = tree_flatten(leaves)
                operands, signature = _host_operands(leaves)
                tree = tree, structure_key(in_tree)
            if operands is not None:
                if unused_updates:
                    note_uses(leaves)
                key = signature
                key += tree, trace_settings()
                latest, ready = self._latest  # comparing a flat key is quicker than hashing it
                if tree is not None or key != latest:
                    ready = self._ready.get(tuple(key))
                    self._latest = key, ready
                if ready is not None and ready[0]():
                    _, run, captures, sizes, out_tree = ready
                    results, types = run(captures + operands, sizes)
                    if out_tree is None:
                        return HostArray(results[0], types[0])
                    _ = this_thread.exit_guard  # as in `tree_unflatten`, without the call
                    return out_tree.unflatten(map(HostArray, results, types))

        flat, static = self._flatten(args, kwargs)
        if any(map(hooks.is_scipy_sparse, flat.leaves)):
            return with_sparse_trees(self._call, flat)
        arrays = flat.arrays()
        concrete = active_trace.get() is EAGER and all(isinstance(x, HostArray) for x in arrays)
        types, weak = [x.type for x in arrays], [x.weak for x in arrays]
        traced, sizes = self._trace(flat, static, types, weak, calls_run_at_once())
        if concrete and not traced.closes_over_tracers:
            with traced.compilation.timed():
                executable = executable_of(traced.program)
            traced.compilation.log()
            captures = list(map(np.asarray, traced.captures))
            if key is not None:
                out_tree = None if traced.out_tree.is_leaf() else traced.out_tree
                prepared: _Prepared = (traced.guards.hold, executable, captures, sizes, out_tree)
                self._remember(self._ready, tuple(key), prepared)
                self._latest = key, prepared
            operands = [contiguous(np.asarray(x)) for x in arrays]
            results, types = executable(captures + operands, sizes)
            return traced.out_tree.unflatten(map(HostArray, results, types))
        return self._bind(traced, sizes, arrays, flat.name)

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    else:
        __call__ = _call

    def _remember(self, table: dict[Hashable, Ready], key: Hashable, ready: Ready) -> None:
        if self._patterns is not None and len(table) >= MOST_REMEMBERED_SIZES:
            table.clear()
        table[key] = ready

    def _bind(self, traced: Traced, sizes: Sizes, arrays: list[Array], name: str) -> Any:
        """Leave the call to the current trace."""
        params = {"program": sized(traced.program, sizes), "name": name, "backend": self.backend}
        traced.guards.pass_on()
        traced.compilation.log()
        operands = strong([*map(as_array, traced.captures), *arrays])
        return traced.out_tree.unflatten(bind_all(call_p, operands, params))

    def _split(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[int | str, Any]]:
        """The traced arguments, in the order of their leaves, and the static ones."""
        traced, places = [], self._static
        static: dict[int | str, Any] = {}
        for n, x in enumerate(args):
            if n in places or n - len(args) in places:
                static[n] = x
            else:
                traced.append(x)
        for name in sorted(kwargs):
            if name in places:
                static[name] = kwargs[name]
            else:
                traced.append(kwargs[name])
        return traced, static

    def _flatten(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[FlatFunction, Hashable]:
        """The call, and what identifies its static arguments."""
        _, static = self._split(args, kwargs)
        for position, value in static.items():
            try:
                hash(value)
            except TypeError:
                kind = "Array" if isinstance(value, Array) else type(value).__name__
                raise TypeError(
                    located(
                        f"{describe_argument(self._function, position)} is static, so it must be "
                        f"hashable, but its type is {kind}. Pass a tuple or a "
                        "frozen dataclass instead; or, if it holds arrays, do not make it static."
                    )
                ) from None
        return FlatFunction(self._function, args, kwargs, static), self._static_keys.of(static)

    def _trace(
        self,
        flat: FlatFunction,
        static: Hashable,
        inputs: list[ShapedArray],
        weak: list[bool],
        symbolic: bool,
    ) -> tuple[Traced, Sizes]:
        """Unless `symbolic`, `shapes=` is only checked: what records this call decides."""
        sizes: Sizes = ()
        if self._patterns is not None:
            shapes, found = match_shapes(self._patterns, flat, [x.shape for x in inputs])
            if symbolic:
                sizes = found
                inputs = [ShapedArray(s, x.dtype) for s, x in zip(shapes, inputs, strict=True)]
        if self._choose is not None:
            return self._choose(flat, inputs), sizes
        structure, settings = structure_key(flat.in_tree), trace_settings()
        rest = (structure, settings, *inputs, *weak)
        traced = self._traced.get((static, rest))
        if traced is None or not traced.guards.hold():
            history, name = self._history, f"jit({flat.name})"
            signature = Signature(flat.in_tree, flat.static, structure, settings, inputs, weak)
            compilation = history.explain(flat, signature, traced.guards if traced else None)
            function = ReturningLengths(flat)
            record = functools.partial(stage, function, inputs, name, weak, flat.describe_input)
            with compilation.timed():
                # A device would have to be sent a borrowed array at every call.
                guarded = trace_guarded(flat, record, traced is not None, self.backend == "cpu")
            if self._bar is not None:
                program = for_long_loops(self._bar, guarded.program, flat.name, self.backend)
                guarded = guarded._replace(program=program)
            traced = Traced(*guarded, function.out_tree, compilation)
            history.compilations.append(compilation)
            history.obstacle = _obstacle_to_keeping(traced, inputs)
            if history.obstacle is None:
                history.kept.append(signature)
                self._traced[static, rest] = traced
                self._traced[self._static_keys.adopt(flat.static), rest] = traced
        return traced, sizes


def _obstacle_to_keeping(traced: Traced, inputs: list[ShapedArray]) -> str | None:
    if traced.closes_over_tracers:
        return "it closes over a traced value, which is another at each call"
    if any(any(lengths_in(*x.shape)) for x in inputs):
        return "the length of an argument depends on values, and is another at each call"
    return None


def with_sparse_trees(function: Callable[..., T], flat: FlatFunction) -> T:
    """Call `function` on the arguments of `flat`, with Ferrule's sparse arrays for SciPy's."""
    convert = hooks.sparse_matrices().as_argument
    leaves = (convert(x) if hooks.is_scipy_sparse(x) else x for x in flat.leaves)
    args, kwargs = flat.arguments(leaves)
    return function(*args, **kwargs)


def trace_settings() -> Hashable:
    """Those that are switched on, so that registering another setting changes no key."""
    settings: tuple[Any, ...] = ()
    for setting in hooks.trace_settings:
        if value := setting.get():
            settings += (setting, value)
    return settings


def _host_operands(leaves: Iterable[Any]) -> tuple[list[np.ndarray] | None, list[Hashable]]:
    """The values and types of the usual kinds of leaf; no values if any is of another kind."""
    operands: list[np.ndarray] = []
    signature: list[Hashable] = []
    for leaf in leaves:
        if isinstance(leaf, HostArray):
            values, known = leaf.values, leaf.type
            if not values.flags.c_contiguous:  # a view or a broadcast: lay it out once and for all
                values = leaf.values = HostArray(contiguous(values), known).values
            operands.append(values)
            signature.append(known.shape)
            signature.append(known.dtype)
            signature.append(leaf.weak)
            continue
        if type(leaf) is np.ndarray and leaf.dtype.isnative:
            values, weak = contiguous(leaf), False
        elif isinstance(leaf, (int, float, complex, np.number, np.bool_)):
            values, weak = np.asarray(leaf), is_weak(leaf)
        else:
            return None, []
        operands.append(values)
        signature += values.shape, values.dtype, weak
    return operands, signature


class _Options(TypedDict, total=False):
    static_argnums: int | Sequence[int] | None
    static_argnames: str | Iterable[str] | None
    donate_argnums: int | Sequence[int] | None
    shapes: object
    backend: str | None
    inline: bool
    progress: bool | str


class _Decorator(Protocol):
    def __call__(self, fun: Callable[P, T], /) -> Jitted[P, T]: ...


@overload
def jit(fun: Callable[P, T], /, **options: Unpack[_Options]) -> Jitted[P, T]: ...
@overload
def jit(fun: None = None, /, **options: Unpack[_Options]) -> _Decorator: ...
def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    shapes: object = None,
    backend: str | None = "cpu",
    inline: bool = False,
    progress: bool | str = False,
) -> Any:
    """Compile `fun` to machine code, once for each set of shapes, dtypes and static arguments.

    Static arguments stay Python values, and must be hashable. `shapes` has an entry for each
    positional argument, such as `("n, 3", None)`: one compilation then serves every `n`.
    `backend="xla"` runs on the best device that XLA finds, and leaves the results there.
    `donate_argnums` is a permission that is never used: arguments stay valid. A call inside another
    compiled function is always inlined, whatever `inline` says. With `progress`, each outermost
    loop that takes a while shows a bar. The result's `compilations` says why each was needed.

    >>> import numpy as np, ferrule
    >>> norm = ferrule.jit(lambda x: np.sqrt(np.sum(x * x)))
    >>> print(norm(np.array([3.0, 4.0])), norm(np.ones(4)))
    5.0 2.0
    >>> norm.compilations[1].reason
    'argument 0 (x) of <lambda>() was float64[2] and is float64[4]'
    """
    if fun is None:
        return functools.partial(
            jit,
            static_argnums=static_argnums,
            static_argnames=static_argnames,
            donate_argnums=donate_argnums,
            shapes=shapes,
            backend=backend,
            progress=progress,
        )
    require_callable("jit", fun)
    if backend not in ("cpu", "xla", None):
        raise ValueError(
            located(
                f'there is no back end called {backend!r}. Use backend="cpu", or backend="xla" '
                "for a GPU or a TPU."
            )
        )
    _listed("donate_argnums", donate_argnums, int)
    numbers = _listed("static_argnums", static_argnums, int)
    names = _listed("static_argnames", static_argnames, str)
    static = _by_position_and_name(fun, numbers, names)
    bar = bar_for(progress) if progress else None
    if backend == "xla":
        return load("ferrule.jitting.xla").XlaJitted(fun, static, shapes, bar)
    return Jitted(fun, static, shapes, bar)


def _listed(option: str, value: Any, kind: type) -> list[Any]:
    several = isinstance(value, Iterable) and not isinstance(value, str)
    items = [] if value is None else list(value) if several else [value]
    items = [item.item() if isinstance(item, np.generic) else item for item in items]
    if not all(isinstance(item, kind) for item in items):
        raise TypeError(located(f"{option} must be one {kind.__name__} or several, not {value!r}."))
    return items


def _by_position_and_name(
    function: Callable[..., Any], numbers: list[int], names: list[str]
) -> frozenset[int | str]:
    """A static argument is static however it is passed."""
    static: set[int | str] = {*numbers, *names}
    if not static:
        return frozenset()
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return frozenset(static)
    kinds = {parameter.kind for parameter in parameters}
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    unknown: list[int | str] = []
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        unknown += [n for n in numbers if not -len(positional) <= n < len(positional)]
        static = {n % len(positional) if n in numbers and positional else n for n in static}
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        unknown += [name for name in names if all(p.name != name for p in parameters)]
    if unknown:
        raise ValueError(
            located(
                f"{function_name(function)}() has no argument {unknown[0]!r} to make static. "
                f"Choose among ({', '.join(p.name for p in parameters)}), counting from 0."
            )
        )
    for pair in enumerate(positional):
        if not static.isdisjoint(pair):
            static.update(pair)
    return frozenset(static)


@contextlib.contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """Run compiled functions, loops and branches as plain Python, to debug them.

    >>> import ferrule
    >>> with ferrule.disable_jit():
    ...     print(ferrule.jit(lambda x: x if x > 0 else -x)(-2.0))
    2.0
    """
    token = jit_disabled.set(disable)
    try:
        yield
    finally:
        jit_disabled.reset(token)
