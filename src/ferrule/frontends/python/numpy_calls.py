"""NumPy's functions and the methods of arrays.

NumPy itself runs those whose arguments are known, and `ferrule.numpy` the others. This adds only
what that has no notion of: which results are views, and which calls write to an argument.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from ferrule import Array
from ferrule import numpy as xp
from ferrule.errors import ConcretizationError, located, require
from ferrule.extend import load_module, staging
from ferrule.frontends.python import masks, mixed
from ferrule.frontends.python.arrays import Buffer, Step, View, fresh, holds_traced, lifted
from ferrule.frontends.python.catching import raise_unless
from ferrule.frontends.python.effects import kept_if_tried
from ferrule.frontends.python.entry import is_callback, pure
from ferrule.frontends.python.functions import call, call_converted
from ferrule.frontends.python.lists import has_rows
from ferrule.frontends.python.native import Keywords, on_tracers, on_values
from ferrule.frontends.python.overlap import source_values
from ferrule.frontends.python.products import hoisted
from ferrule.frontends.python.state import refusal, this_run
from ferrule.frontends.python.values import concrete, is_traced, leaves, names_in, plain, views_in

_CONVERTING = names_in("array asarray asanyarray ascontiguousarray astype require")
_WITHOUT_AXES = _CONVERTING | names_in("where select tensordot full")  # give arrays, never scalars
_PERMUTING = names_in("transpose permute_dims swapaxes moveaxis rollaxis matrix_transpose")
_ADDING_AXES = names_in("squeeze expand_dims atleast_1d atleast_2d atleast_3d")
_FLIPPING = names_in("flip flipud fliplr")
_REARRANGING = names_in("rot90 split array_split hsplit vsplit dsplit unstack")
_READ_ONLY = names_in("diagonal diag broadcast_to sliding_window_view")
_MAY_ALIAS = names_in(
    "einsum view real_if_close trim_zeros broadcast_arrays matrix_power ix_ asfortranarray "
    "atleast_1d atleast_2d atleast_3d"
)
_WRITING = names_in("put put_along_axis place fill_diagonal putmask copyto")
# Methods that do just what the function of their name does.
_ALSO_FUNCTIONS = _PERMUTING | _ADDING_AXES | _WRITING | _CONVERTING
_ALSO_FUNCTIONS |= names_in("reshape ravel diagonal")
_CHECKING = names_in(  # these may raise for some values
    "take take_along_axis put put_along_axis at choose bincount repeat delete insert nanargmax "
    "nanargmin ravel_multi_index unravel_index asarray_chkfinite matrix_power"
)
_ASKING = names_in("shape ndim size iscomplexobj isrealobj result_type")
_REFUSED = names_in(
    "save savez savez_compressed savetxt tofile dump memmap as_strided shares_memory nditer "
    "may_share_memory setflags setfield seterr set_printoptions"
)
# These give C's order, whatever they are given; those after them may not, even if given that.
_ORDERED = names_in("dot matmul flatten zeros ones empty full eye outer")
_DISORDERED = _PERMUTING | names_in(
    "einsum column_stack dstack take_along_axis delete argwhere cov corrcoef rot90"
)


def call_numpy(function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    name, kwargs = getattr(function, "__name__", ""), dict(kwargs)
    args = list(map(lifted, args))
    if name in _REFUSED:
        raise refusal(f"numpy's {name} works on memory or files. Call it outside the function.")
    if function is np.errstate and {"raise", "call"} & set(kwargs.values()):
        raise refusal("compiled code gives inf or NaN without raising. Test with np.isfinite.")
    if isinstance(function, np.ufunc) and len(args) > function.nin:
        args, kwargs["out"] = args[: function.nin], tuple(args[function.nin :])
    if kwargs.get("out") is not None:
        return _into(kwargs.pop("out"), function, args, kwargs)
    if function is np.vectorize:
        return function(*args, **kwargs)
    if isinstance(function, np.vectorize):
        return _vectorized(function, args, kwargs)
    if function is np.ndarray and len(args) < 3 and "buffer" not in kwargs:
        function, name = np.zeros, "zeros"
    if name in ("empty", "empty_like"):  # so that equal calls trace to equal programs
        function = getattr(np, name := name.replace("empty", "zeros"))
    if not args and kwargs and name in _CONVERTING | _PERMUTING | _WRITING | {"reshape", "ravel"}:
        args = [lifted(kwargs.pop(next(iter(inspect.signature(function).parameters))))]
    if args and isinstance(args[0], View):
        result = _on_view(function, name, args[0], args[1:], kwargs)
        if result is not NotImplemented:
            return result
    if args and has_rows(args[0]) and name in ("stack", "vstack", "concatenate", "column_stack"):
        return _joined(name, lifted(plain(args[0])), *args[1:], **kwargs)
    return _computed(function, _counterpart(function), name, args, kwargs)


def _counterpart(function: Any) -> Callable[..., Any] | None:
    name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return getattr(_counterpart(owner), name, None)
    for module in (np, np.linalg, np.fft):
        if getattr(module, name, None) is function:
            return getattr(load_module(f"ferrule.{module.__name__}"), name, None)
    return None


def _computed(function: Any, ours: Any, name: str, args: Sequence[Any], kwargs: Keywords) -> Any:
    """The result in new memory, or as an alias of what it may share memory with."""
    given = args, dict(kwargs)
    has_callback = any(map(is_callback, leaves(given)))
    if not is_traced(given) and not (has_callback and ours):
        result = on_values(function, args, kwargs, is_numpys=True)
    elif name in ("dot", "matmul") and not kwargs and (product := hoisted(args)) is not None:
        result = fresh(product)
    elif ours is None:
        return _without_counterpart(function, name, args, kwargs)
    else:
        if isinstance(function, np.ufunc) and function.signature is None:
            ours = functools.partial(masks.elementwise, ours)
        elif name in masks.REDUCTIONS:
            ours = functools.partial(masks.reduction, ours)
        is_plain = name not in _DISORDERED and kwargs.get("order") in (None, "C", "K")
        is_plain &= getattr(function, "__module__", "numpy") == "numpy"
        result = on_tracers(ours, args, kwargs, is_plain)
        if name in _MAY_ALIAS or kwargs.get("copy", True) is False or kwargs.get("n") == 0:
            sources = views_in(given)
            for view in views_in(result) if name != "einsum" or len(sources) == 1 else ():
                view.buffer.may_alias(x for s in sources for x in (s.buffer, *s.buffer.aliases))
        if name in ("solve", "inv", "cholesky"):
            return unless_singular(result, name, given)
        if name in _CHECKING or any(staging.is_ragged(x.shape) for x in views_in(given)):
            kept_if_tried(result)
        if isinstance(result, Array) and (name in _WITHOUT_AXES or name.endswith("_like")):
            return View(Buffer(result, True))  # with no axes
    if name in _ORDERED and isinstance(result, View) and "order" not in kwargs:
        result.buffer.is_ordered = not result.buffer.aliases
    return result


def _without_counterpart(function: Any, name: str, args: Sequence[Any], kwargs: Keywords) -> Any:
    """Much of NumPy is written in Python, and can be converted as the user's code is."""
    with contextlib.suppress(ConcretizationError):
        return on_values(function, args, kwargs, is_numpys=True)
    source = getattr(function, "_implementation", function)
    if not hasattr(function, "__name__"):  # a polynomial
        source, args = type(function).__call__, [function, *args]
    error = refusal(
        f"ferrule.numpy has no {name or type(function).__name__}, so it cannot take traced values. "
        "Write it with other functions, or call it through ferrule.pure_callback."
    )
    if not isinstance(source, FunctionType):
        raise error
    try:
        return call_converted(source, *args, **kwargs)
    except ConcretizationError as cause:
        raise error from cause


def unless_singular(result: View, name: str, given: object) -> View:
    """Ferrule's factorisations give NaN where NumPy's and SciPy's raise."""
    values = result.read()
    is_sound = xp.isfinite(values).all()
    for view in views_in(given):
        is_sound |= ~xp.isfinite(view.read(True)).all()
    complaint = "positive definite" if name.startswith("cho") else "invertible"
    message = f"the matrix of {name} is not {complaint}."
    raise_unless(lambda: is_sound, np.linalg.LinAlgError, message)
    return fresh(require(values, is_sound, message, np.linalg.LinAlgError), False)


def _into(out: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    targets = [lifted(x) for x in (out if isinstance(out, tuple) else [out])]
    mask = kwargs.pop("where", True) if isinstance(function, np.ufunc) else True
    casting = kwargs.pop("casting", "same_kind")
    with np.errstate(all="ignore") if mask is not True else contextlib.nullcontext():
        results = call_numpy(function, args, kwargs)
    results = list(results) if len(targets) > 1 else [results]
    for place, (target, result) in enumerate(zip(targets, results, strict=True)):
        if target is None:
            continue
        if not isinstance(target, View) or not np.can_cast(result.dtype, target.dtype, casting):
            raise TypeError(located(f"out= must be an array that can hold {result.dtype}."))
        if mask is not True:
            result = call_numpy(
                np.where, [mask, call_numpy(np.astype, [result, target.dtype], {}), target], {}
            )
        target.write((...,), plain(result))
        results[place] = target
    return tuple(results) if len(targets) > 1 else results[0]


def _vectorized(function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    options = {"excluded": function.excluded, "signature": function.signature}

    def element(*args: object, **kwargs: object) -> object:
        result = call(function.pyfunc, *args, **kwargs)
        kinds = (
            {type.dtype.kind for type in mixed.cases_of(result)} if mixed.is_mixed(result) else ()
        )
        if len(kinds) > 1 and not function.otypes:
            raise refusal(
                "np.vectorize takes its dtype from the first element, and this function may give "
                "an integer or a float. Pass otypes=[float], or write 0.0 for 0."
            )
        return result

    result = on_tracers(xp.vectorize(pure(element, this_run().runtime), **options), args, kwargs)
    return array_method(result, "astype", function.otypes[0]) if function.otypes else result


def _joined(name: str, rows: View, axis: int = 0) -> Any:
    """Of a list of any length, given as an array."""
    values = rows.read(True)
    if name == "column_stack":
        axis = 1
    if name != "stack" and (name == "concatenate" or values.ndim > 2):
        axis %= values.ndim - 1
        moved = xp.moveaxis(values, 0, axis)
        shape = moved.shape
        return fresh(
            moved.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]), False
        )
    values = values[:, None] if values.ndim == 1 and name != "stack" else values
    return fresh(xp.moveaxis(values, 0, axis), axis == 0)


def _on_view(function: Any, name: str, x: View, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """NotImplemented for a function that only computes."""
    if name in _ASKING or name.endswith("_like"):
        if holds_traced(x.shape) or is_traced([args, kwargs]) or mixed.is_mixed(x.buffer.value):
            return NotImplemented
        like = np.broadcast_to(np.zeros((), x.dtype), x.shape)
        options = {"order": "C"} if name.endswith("_like") else {}
        result = on_values(functools.partial(function, like), args, options | kwargs, True)
        if isinstance(result, View):
            result.buffer.is_ordered &= x.is_ordered or result.ndim < 2
        return result
    if name in _WRITING or (name == "at" and isinstance(function.__self__, np.ufunc)):
        return _written(function, name, x, args, kwargs)
    if name == "nan_to_num" and not kwargs.pop("copy", args[0] if args else True):
        return _into(x, function, [x, *(args and [True, *args[1:]])], kwargs)
    if name in _CONVERTING:
        return _converted(function, name, x, *args, **kwargs)
    if name in _PERMUTING:
        like = np.broadcast_to(0, range(2, x.ndim + 2))
        order = function(like, *concrete(args), **concrete(kwargs)).shape
        return x.transposed([size - 2 for size in order])
    if name in _FLIPPING:
        axes = concrete(kwargs.get("axis", args[0] if args else None))
        axes = {"flipud": 0, "fliplr": 1}.get(name, range(x.ndim) if axes is None else axes)
        axes = np.lib.array_utils.normalize_axis_tuple(axes, x.ndim)
        return x.indexed(tuple(slice(None, None, -1 if n in axes else None) for n in range(x.ndim)))
    if name in ("real", "imag"):
        return array_attribute(x, name)
    if name in ("reshape", "ravel") or (name in _ADDING_AXES and not views_in(args)):
        return _reshaped(function, name, x, args, kwargs)
    if name in _REARRANGING or (name in _READ_ONLY and (name != "diag" or x.ndim == 2)):
        return _rearranged(function, name, x, args, kwargs)
    return NotImplemented


def _converted(
    function: Any, name: str, x: View, dtype: Any = None, *rest: object, **options: Any
) -> Any:
    """`x` itself, if NumPy would not copy it."""
    copy = options.get("copy", name in ("array", "astype"))
    if copy or (dtype is not None and mixed.is_mixed(x.buffer.value)):
        return NotImplemented
    if (dtype is not None and np.dtype(dtype) != x.dtype) or x.is_flat:
        return NotImplemented
    if rest or options.keys() - {"copy", "order", "subok"} or options.get("order") == "F":
        return fresh(
            plain(_computed(function, _counterpart(function), name, [x, dtype, *rest], options)),
            False,
            [x],
        )
    if name == "ascontiguousarray" or options.get("order") == "C":
        if (layout := x.strided()) is None:
            return fresh(x.copy_of().read(), True, [x])
        return x if layout.flags.c_contiguous else x.copy_of()
    return x


def _reshaped(function: Any, name: str, x: View, args: Sequence[Any], kwargs: Keywords) -> View:
    """A view or a copy, as the strides decide; where they are not known, a copy that may be one."""
    result = _computed(function, _counterpart(function), name, [x.copy_of(), *args], kwargs)
    order = next((each for each in args if isinstance(each, str)), kwargs.get("order", "C"))
    if name in _ADDING_AXES or (result.shape == x.shape and name == "reshape"):
        return x.reshaped(result.shape)
    if order in ("A", "K") and not x.is_ordered:
        raise refusal(f'order="{order}" depends on the layout of this array. Use "C" or "F".')
    if kwargs.get("copy"):
        return result
    if order == "F" or (layout := x.strided()) is None:
        return fresh(result.read(), order != "F", [x])
    with contextlib.suppress(ValueError):
        if name == "reshape" or layout.flags.c_contiguous:
            np.reshape(layout, result.shape, copy=False)
            return x.reshaped(result.shape)
    return result.copy_of()


def _rearranged(function: Any, name: str, x: View, args: Sequence[Any], kwargs: Keywords) -> Any:
    """Views that are written to by the positions of their elements."""
    args, kwargs = concrete(args), concrete(dict(kwargs))
    ours = _counterpart(function)

    def parts(whole: Any) -> Any:
        if isinstance(whole, np.ndarray) or ours:
            return (ours if isinstance(whole, Array) else function)(whole, *args, **kwargs)  # type: ignore[misc]
        return whole.ravel()[parts(np.arange(whole.size).reshape(whole.shape))]

    def view(place: int | None) -> View:
        def get(whole: Any) -> Any:
            return parts(whole) if place is None else parts(whole)[place]

        def put(whole: Any, part: Any) -> Any:
            flat = View(Buffer(whole.ravel(), True))
            flat.write((get(np.arange(math.prod(whole.shape)).reshape(whole.shape)),), part)
            return flat.read().reshape(whole.shape)

        complaint = f"the result of {name} is read-only. Write to a copy, or to the array itself."
        return x.followed_by(Step(get, put), complaint if name in _READ_ONLY else "")

    results = parts(x.read())
    if isinstance(results, (list, tuple)):
        return this_run().made(type(results)(map(view, range(len(results)))))
    return view(None)


def _written(function: Any, name: str, x: View, args: Sequence[Any], kwargs: Keywords) -> None:
    if name == "copyto" and args:
        args = [source_values(x, (...,), args[0]), *args[1:]]
    if not is_traced([x, args, dict(kwargs)]):
        values = x.read().copy()
        function(values, *plain(args), **plain(dict(kwargs)))
    elif name == "copyto":
        source = plain(args[0] if args else kwargs["src"], True)
        values = xp.where(
            plain(kwargs.get("where", True)), xp.asarray(source, x.dtype), x.read(True)
        )
    elif name == "putmask":
        mask, source = plain(args, True)
        values = xp.where(mask, xp.resize(xp.asarray(source, x.dtype), x.shape), x.read(True))
    else:
        values = plain(
            _computed(
                function, _counterpart(function), name, [x, *args], {**kwargs, "inplace": False}
            )
        )
    x.write((...,), values)


def array_attribute(x: View, name: str) -> Any:
    if name in ("shape", "ndim", "size", "dtype"):
        return getattr(x, name)
    if name in ("T", "mT"):
        return call_numpy(np.transpose if name == "T" else np.matrix_transpose, [x], {})
    if name == "flat":
        flat = x.reshaped((x.size,))
        flat.is_flat = True
        return flat
    if name in ("real", "imag"):
        return _part(x, name)
    if name in ("itemsize", "nbytes"):
        return x.dtype.itemsize * (x.size if name == "nbytes" else 1)
    if name in ("at", "__array_namespace__"):
        return getattr(x.read(True), name)
    if not callable(getattr(np.ndarray, name)):
        raise refusal(f"an array's {name} is about its memory, which the compiler lays out.")
    return functools.partial(array_method, x, name)


def _part(x: View, name: str) -> Any:
    if x.dtype.kind != "c":
        return x if name == "real" else call_numpy(np.zeros_like, [x], {})

    def put(whole: Any, part: Any) -> Any:
        if isinstance(whole, np.ndarray):
            setattr(whole := whole.copy(), name, part)
            return whole
        pair = xp.stack([part, whole.imag] if name == "real" else [whole.real, part], -1)
        return pair.view(whole.dtype).reshape(whole.shape)

    return x.followed_by(Step(lambda whole: getattr(whole, name), put))


def array_method(x: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Of a view, or of a traced scalar."""
    if name in ("item", "tolist"):
        return _as_python_numbers(x, name, args)
    if not isinstance(x, View):
        return on_tracers(getattr(Array, name), [x, *args], kwargs)
    if name in ("reshape", "transpose") and len(args) > 1:
        args = (args,)
    if name == "copy" and not args and not kwargs:
        return x.copy_of()
    if name == "view" and not args and not kwargs:
        return x.indexed((...,))
    if name in ("conj", "conjugate") and x.dtype.kind != "c":
        return x
    if name == "fill":
        return x.write((...,), plain(*args))
    if name in ("sort", "partition"):
        return x.write((...,), plain(call_numpy(getattr(np, name), [x, *args], kwargs)))
    if name in _ALSO_FUNCTIONS:
        if name == "astype" and "dtype" in kwargs:
            args = (kwargs.pop("dtype"),)
        return call_numpy(getattr(np, name), [x, *args], kwargs)
    if name in _REFUSED or name == "resize":
        raise refusal(
            f"an array's {name}() works on memory or files. Call it outside the function."
        )
    if (out := kwargs.pop("out", None)) is not None:
        return _into(out, getattr(np, name), [x, *args], kwargs)
    if name == "copy":
        return fresh(x.copy_of().read(), False)
    return _computed(
        getattr(np.ndarray, name), getattr(Array, name, None), name, [x, *args], kwargs
    )


def _as_python_numbers(x: Any, name: str, index: Sequence[object]) -> Any:
    def listed(values: Any) -> Any:
        if values.shape:
            return this_run().made([listed(mixed.like(row, values)) for row in values])
        return mixed.by_types(number, [values])

    def number(values: Any) -> Any:
        dtype = np.result_type(type(values.dtype.type(0).item()))
        return (
            staging.with_weak(values.astype(dtype), True)
            if isinstance(values, Array)
            else values.item()
        )

    values = plain(x)
    if index:
        index = plain(index[0] if len(index) == 1 else index)
        values = (
            plain(x, True)[index] if isinstance(index, tuple) else plain(x, True).ravel()[index]
        )
    return listed(mixed.like(values.reshape(()) if name == "item" else values, plain(x)))
