"""Python's operators, subscripts and attributes, on any value that a converted function holds."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ferrule import Array
from ferrule import numpy as xp
from ferrule.errors import ConcretizationError, located
from ferrule.extend import Dim, Size, staging
from ferrule.frontends.python import lists, mixed, state
from ferrule.frontends.python.arithmetic import (
    COMPARISONS,
    apply,
    apply_in_place,
    function_of,
    weak,
)
from ferrule.frontends.python.arrays import Index, View, lifted
from ferrule.frontends.python.catching import fail_if, raise_unless
from ferrule.frontends.python.effects import Text, load, text, throw
from ferrule.frontends.python.functions import call, is_users, special
from ferrule.frontends.python.lists import NUMBERS, expanded, has_rows
from ferrule.frontends.python.matrices import like_operands
from ferrule.frontends.python.native import adopted, on_tracers, on_values
from ferrule.frontends.python.numpy_calls import array_attribute, array_method, call_numpy
from ferrule.frontends.python.overlap import source_values
from ferrule.frontends.python.state import (
    CONTAINERS,
    Choice,
    Fields,
    Maybe,
    is_plain_object,
    refusal,
    this_run,
)
from ferrule.frontends.python.values import concrete, is_traced, leaves, mapped, plain
from ferrule.tree_util import tree_flatten

_SCALARS = {int, float, bool, complex, np.float64, np.int64}
_NUMERIC = (View, *NUMBERS)
_SEQUENCES = (list, tuple)
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905


def unary(name: str, x: Any) -> Any:
    if isinstance(x := lifted(x), _NUMERIC):
        return apply(name, x)
    method = special(x, f"__{name}__")
    return call(method, x) if method else like_operands(adopted([function_of(name)(x)]), name, [x])


def binary(name: str, a: Any, b: Any) -> Any:
    if type(a) in _SCALARS and type(b) in _SCALARS:
        return function_of(name)(a, b)
    a, b = lifted(a), lifted(b)
    if isinstance(a, _NUMERIC) and isinstance(b, _NUMERIC):
        return apply(name, a, b)
    number, word = (a, b) if isinstance(a, NUMBERS) else (b, a)
    if name in ("eq", "ne") and isinstance(number, NUMBERS) and isinstance(word, str | None):
        return name == "ne"
    reflected = COMPARISONS.get(name, f"r{name}")
    for own, other, title in ((a, b, name), (b, a, reflected)):
        if method := special(own, f"__{title}__"):
            if (result := call(method, own, other)) is not NotImplemented:
                return result
        elif isinstance(own, View) and isinstance(other, (*_SEQUENCES, range)):
            return apply(name, a, b)
    if isinstance(a, Text) or isinstance(b, Text) or (isinstance(a, str) and name == "mod"):
        if name not in _BINARY:
            raise refusal(Text.reason)
        return text(function_of(name), a, b)
    if isinstance(a, (*CONTAINERS, tuple, str)) or isinstance(b, (*CONTAINERS, tuple, str)):
        return _on_containers(name, a, b)
    with contextlib.suppress(ConcretizationError):
        if not any(type(x).__module__.startswith("ferrule.scipy") for x in (a, b)):
            return on_values(function_of(name), [a, b], {})
    return on_tracers(function_of(name), [a, b], {})


def _on_containers(name: str, a: Any, b: Any) -> Any:
    number = a if isinstance(a, NUMBERS) else b
    if isinstance(number, (Array, np.generic)) and not getattr(number, "weak", False):
        is_repeat = name == "mul" and number.dtype.kind in "iu"
        if not is_repeat and all(isinstance(x, (*_SEQUENCES, *NUMBERS)) for x in (a, b)):
            return apply(name, a, b)
    a = a if name == "add" else expanded(a)
    is_alike = any(isinstance(a, kind) and isinstance(b, kind) for kind in _SEQUENCES)
    items = [*a, *expanded(b)] if name in COMPARISONS and is_alike else []
    if all(isinstance(x, NUMBERS) for x in items) and any(isinstance(x, Array) for x in items):
        return _lexicographic(name, a, expanded(b))
    if name in ("eq", "ne") and any(isinstance(x, Dim) for x in leaves([a, b])) and a != b:
        concrete([a, b])  # sizes that differ in form may be equal
    a, b = (concrete(x) if isinstance(x, (*NUMBERS, View)) else x for x in (a, expanded(b)))
    return adopted([function_of(name)(a, b)])


def _lexicographic(name: str, a: Sequence[object], b: Sequence[object]) -> Array:
    """Python compares the first pair that differs, in which a NaN does not differ from itself."""
    holds = function_of(name)(len(a), len(b))
    for x, y in reversed(list(zip(a, b, strict=False))):
        if x is not y:
            holds = xp.where(binary("eq", x, y), holds, binary(name, x, y))
    return weak(holds)


def in_place(name: str, a: Any, b: Any) -> Any:
    """`a += b`, and its kin."""
    if isinstance(a := lifted(a), View):
        apply_in_place(name, a, b)
        return a
    if method := special(a, f"__i{name}__"):
        result = call(method, a, b)
        return binary(name, a, b) if result is NotImplemented else result
    if isinstance(a, NUMBERS) or not hasattr(type(a), f"__i{name}__"):
        return binary(name, a, b)
    if not isinstance(a, CONTAINERS):
        this_run().require_own(a, "an update in place", "Write a = a + b.")
        return function_of(f"i{name}")(a, concrete(b))
    if isinstance(a, list) and isinstance(lifted(b), View):  # NumPy takes this for an addition
        return binary(name, a, b)
    this_run().contents(state.Items, a).prepare_write()
    if isinstance(a, list) and name != "add":
        lists.expand(a)
    return function_of(f"i{name}")(a, unpacked(b))


def relation(name: str, a: Any, b: Any) -> Any:
    """A comparison, or one of `is`, `is not`, `in` and `not in`."""
    if name in COMPARISONS:
        return binary(name, a, b)
    holds = _is(lifted(a), lifted(b)) if name.startswith("is") else _contains(lifted(b), a)
    return negated(holds) if "not" in name else holds


def _is(a: Any, b: Any) -> Any:
    for x, other in ((a, b), (b, a)):
        if isinstance(x, Maybe) and other is None:
            return negated(x.is_set)
        if isinstance(x, Array) and isinstance(other, bool):
            is_bool = mixed.asked(lambda number: type(number) is bool, x)
            return is_bool is not False and binary("and", is_bool, truth(binary("eq", x, other)))
    a, b = load(a), load(b)
    if Choice in (type(a), type(b)):
        return _by_cases(_is, a, b)
    if isinstance(a, View) and isinstance(b, View):
        if b.buffer in a.buffer.aliases:
            raise refusal("whether these are one array depends on the path taken. Keep a flag.")
        return a is b or (a.buffer is b.buffer and not a.steps and not b.steps)
    return a is b


def _contains(container: Any, x: Any) -> Any:
    if method := special(container, "__contains__"):
        return truth(call(method, container, x))
    if isinstance(container, Text):
        container.refuse()
    if isinstance(container, View) or has_rows(container):
        return truth(call_numpy(np.any, [call_numpy(np.equal, [container, x], {})], {}))
    if isinstance(container, (*_SEQUENCES, set, frozenset, dict, range)) and is_traced(
        [x, container]
    ):
        numbers = [x, *container]
        if all(isinstance(each, NUMBERS) for each in numbers):
            return weak(xp.equal(xp.asarray(numbers[1:]), x).any())
    return key_of(x) in unpacked(container)


def truth(x: Any) -> bool | Array:
    """`bool(x)`, which may be traced."""
    if x is True or x is False:
        return x
    if isinstance(x, Maybe):
        return weak(x.is_set & truth(x.value))
    if has_rows(x := lifted(x)):
        x = lists.length_of(x)
    if isinstance(x, View) and (x.is_traced or x.size != 1):
        if x.size != 1:
            return bool(x.read())  # which raises
        x = x.read().reshape(())
    if isinstance(x, Dim):
        return binary("ne", x, 0)
    if isinstance(x, Array):
        return weak(x if x.dtype == bool else x != 0)
    if method := special(x, "__bool__") or (not hasattr(x, "__bool__") and special(x, "__len__")):
        return truth(call(method, x))
    return bool(plain(x) if isinstance(x, View) else x)


def negated(test: bool | Array) -> bool | Array:
    return weak(xp.logical_not(test)) if isinstance(test, Array) else not test


def unpacked(iterable: Any) -> Any:
    """What Python may iterate over, in place of `iterable`."""
    if type(iterable := load(iterable)) is Choice:
        iterable = _by_cases(lambda option: option, iterable)
    if method := special(iterable, "__iter__"):
        iterable = call(method, iterable)
    if method := special(iterable, "__next__"):
        return iter(functools.partial(call, method, iterable), state.UNSET)
    if isinstance(iterable, Iterator):
        this_run().require_own(iterable, "advancing an iterator", "Make a list or an array of it.")
    return expanded(lifted(iterable))


def key_of(key: Any) -> Any:
    """As a dict needs it."""
    if not any(isinstance(leaf, (Array, Dim)) for leaf in leaves(key)):
        return key
    try:
        return concrete(key)
    except ConcretizationError:
        raise refusal("a traced value cannot be the key of a dict. Index an array.") from None


def _position(index: Any) -> Any:
    """In a list, a known integer or slice if it can be."""
    with contextlib.suppress(ConcretizationError):
        return concrete(index)
    index = plain(index)
    is_flag = mixed.is_mixed(index) and index.dtype.kind in "iu"  # True serves for 1 here
    index = index if is_flag else mapped(mixed.as_index, index)
    if isinstance(index, Array) and (index.shape or index.dtype.kind not in "biu"):
        raise TypeError(located(f"a list index must be an integer, not {index.type}."))
    return index if isinstance(index, slice) else xp.asarray(index, int)


def _subscript(index: Any, array: View) -> Index:
    """With plain entries. A handler of IndexError gets its turn here."""
    index = mapped(mixed.as_index, plain(index))
    entries = index if isinstance(index, tuple) else (index,)
    if this_run().is_trying and is_traced([entries, array.shape]):
        for entry, size in _positions(entries, array.shape):
            _check_position(entry, size)
    return entries


def _positions(entries: Index, shape: Sequence[Size]) -> Iterator[tuple[Array, Size]]:
    """The integers and arrays of them, each with the size of its axis."""
    arrays = [
        None if x is None or x is ... or isinstance(x, slice) else xp.asarray(x) for x in entries
    ]
    widths = [
        int(isinstance(entry, slice)) if x is None else x.ndim if x.dtype == bool else 1
        for entry, x in zip(entries, arrays, strict=True)
    ]
    axis = 0
    for entry, x, width in zip(entries, arrays, widths, strict=True):
        if x is not None and x.dtype.kind in "iu" and sum(widths) <= len(shape):
            yield x, shape[axis]
        axis += len(shape) - sum(widths) if entry is ... else width


def _check_position(index: Array, size: Any) -> None:
    low, high = staging.bounds_of(index)
    if not (isinstance(size, int) and -size <= low and high < size):
        place = index.astype(int)
        raise_unless(lambda: (place >= -size) & (place < size), IndexError, "index out of range")


def item(container: Any, index: Any) -> Any:
    if isinstance(container := lifted(container), View):
        return container.indexed(_subscript(index, container))
    if method := special(container, "__getitem__"):
        return call(method, container, index)
    if isinstance(container, (*_SEQUENCES, deque)):
        return _item_of_sequence(container, _position(index))
    if isinstance(container, range) and is_traced(index):
        return weak(item(np.asarray(container), index))
    if isinstance(container, dict):
        if (key := key_of(index)) not in container and isinstance(container, defaultdict):
            Items(container)[key] = call(container.default_factory)  # type: ignore[arg-type]
        return load(container[key])
    for name in ("r_", "c_", "mgrid", "ogrid"):
        if container is getattr(np, name) and is_traced(index):
            container = getattr(xp, name)
    if isinstance(container, Mapping):
        return container[key_of(index)]
    if type(container).__module__.startswith("ferrule"):
        return on_tracers(operator.getitem, [load(container), index], {})
    if container is np.s_:
        return index
    is_numpys = type(container).__module__.startswith("numpy.lib")
    return on_values(lambda key: container[key], [index], {}, is_numpys)


def _item_of_sequence(items: Any, index: Any) -> Any:
    if not has_rows(items) and not is_traced(index):
        return adopted([items[index]]) if isinstance(index, slice) else load(items[index])
    if isinstance(index, slice):
        return this_run().made([lists.rows_of(items).part(index)])
    if isinstance(index, int) and -len(items) < index < 0:  # appended since the rows
        return load(items[index])
    if this_run().is_trying:
        _check_position(xp.asarray(index), lists.length_of(items))
    return lists.rows_of(list(items)).item(index)


def _by_cases(function: Callable[..., Any], *args: Any) -> Any:
    if Choice not in map(type, args):
        return function(*args)
    runtime: Any = this_run().runtime
    return runtime.by_cases(function)(*args)


class Items:
    """`Items(x)[i] = y` is `x[i] = y`."""

    def __init__(self, container: Any) -> None:
        self.owner = lifted(container)

    def __getitem__(self, index: Any) -> Any:
        return _by_cases(item, self.owner, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        owner, run = self.owner, this_run()
        if type(owner) is Choice or type(index) is Choice:
            _by_cases(lambda x, key: Items(x).__setitem__(key, value), owner, index)
        elif isinstance(owner, View):
            index = _subscript(index, owner)
            owner.write(index, source_values(owner, index, value))
        elif method := special(owner, "__setitem__"):
            call(method, owner, index, value)
        elif isinstance(owner, CONTAINERS):
            run.contents(state.Items, owner).prepare_write()
            index = key_of(index) if isinstance(owner, dict) else _position(index)
            if isinstance(index, slice):
                lists.expand(owner)  # type: ignore[arg-type]
                owner[concrete(index)] = unpacked(value)  # type: ignore[index]
            elif isinstance(owner, list) and (has_rows(owner) or is_traced(index)):
                if run.is_trying:
                    item(owner, index)
                    run.contents(state.Items, owner).prepare_write()
                owner[:] = [lists.rows_of(owner).with_item(index, value)]
            else:
                owner[index] = value  # type: ignore[index]
        elif isinstance(owner, (tuple, str, *NUMBERS)):
            raise TypeError(located("only an array, a list or a dict takes an item assignment."))
        else:
            run.require_own(owner, f"writing to a {type(owner).__name__}", "Use arrays for it.")
            try:
                owner[concrete(index)] = concrete(value)
            except ConcretizationError as error:
                is_sparse = hasattr(owner, "tocsr")
                fix = (
                    "Collect the entries in lists, for coo_array." if is_sparse else "Use an array."
                )
                raise refusal(
                    f"a {type(owner).__name__} cannot hold traced values. {fix}"
                ) from error

    def __delitem__(self, index: Any) -> None:
        call(self.owner.__delitem__, key_of(index))


def attribute(owner: Any, name: str, may_be_none: bool = False) -> Any:
    if name == "__class__":
        return asked(type, owner)
    if name == "__dict__" and is_plain_object(owner):  # to write to which is to set attributes
        run = this_run()
        run.cells[id(vars(owner)), state.Items] = run.contents(Fields, owner)
    if name in ("dtype", "itemsize", "nbytes") and mixed.is_mixed(values := _held(owner)):
        mixed.asked(np.result_type, values)  # which refuses if they differ
    if isinstance(owner := lifted(owner), View):
        return array_attribute(owner, name)
    if isinstance(owner, Array):
        for type_, case in mixed.cases_of(owner).items() if name != "at" else ():
            if not hasattr(number := type_.example(), name):
                fail_if(case.holds, functools.partial(_lacks, number, name), AttributeError)
        if name == "is_integer":
            return functools.partial(weak, owner % 1 == 0)
        if not hasattr(owner, name):
            raise refusal(f"a traced number has no {name}. Use NumPy's function for it.")
        if callable(member := getattr(owner, name)):
            return functools.partial(array_method, owner, name)
        if isinstance(member, Array):
            return mixed.by_types(lambda x: staging.with_weak(getattr(x, name), x.weak), [owner])
        return member
    member = _member(owner, name)
    if isinstance(member, property) and is_users(member.fget):
        return call(member.fget, owner)
    if isinstance(member, functools.cached_property) and name not in vars(owner):
        value = call(member.func, owner)
        if this_run().birth(owner) is not None:
            Attributes(owner)[name] = value
        return value
    if isinstance(owner, Text):
        owner.refuse()
    if name == "bit_generator":
        this_run().require_current(owner)
    if name == "message" and isinstance(owner, Mapping) and is_traced(owner):  # a solver's
        fields, tree = tree_flatten(owner)
        numbers = [None if np.ndim(field) else field for field in fields]
        return text(lambda *values: tree.unflatten(values).message, *numbers)
    if isinstance(member, property):
        return like_operands(adopted([getattr(owner, name)]), name, [owner])
    return load(getattr(owner, name), may_be_none)


def _lacks(number: object, name: str) -> None:
    throw(AttributeError(located(f"{type(number).__name__!r} object has no attribute {name!r}")))


def _member(owner: object, name: str) -> object:
    return next((vars(cls)[name] for cls in type(owner).__mro__ if name in vars(cls)), None)


def _held(x: Any) -> Any:
    return x.buffer.value if isinstance(x, View) else x


def asked(question: Callable[[Any], Any], x: Any) -> Any:
    """The answer to a question about the type of `x`."""
    return mixed.asked(question, x) if mixed.is_mixed(x) else question(example(x))


def example(x: Any) -> Any:
    """A value of the type that `x` would have in Python."""
    if isinstance(x, (Maybe, Choice)):
        x.refuse()
    if isinstance(x := lifted(x), View):
        return np.zeros((1,) * x.ndim, x.dtype)
    if isinstance(x, Array):
        return mixed.Type.of(x).example()
    return 0 if isinstance(x, Dim) else "" if isinstance(x, Text) else x


class Attributes:
    """`Attributes(x)["a"] = y` is `x.a = y`."""

    def __init__(self, owner: Any) -> None:
        self.owner = lifted(owner)

    def __getitem__(self, name: str) -> Any:
        return _by_cases(attribute, self.owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        owner = self.owner
        member = _member(owner, name)
        if type(owner) is Choice:
            _by_cases(lambda x: Attributes(x).__setitem__(name, value), owner)
        elif isinstance(owner, View):
            _set_array_attribute(owner, name, value)
        elif method := special(owner, "__setattr__"):
            call(method, owner, name, value)
        elif isinstance(member, property) and is_users(member.fset):
            call(member.fset, owner, value)
        else:
            self._prepare_write()
            setattr(owner, name, value)

    def __delitem__(self, name: str) -> None:
        self._prepare_write()
        delattr(self.owner, name)

    def _prepare_write(self) -> None:
        this_run().contents(Fields, self.owner).prepare_write()
        if isinstance(self.owner, dict):  # whose attributes are often its items
            this_run().contents(state.Items, self.owner).prepare_write()


def _set_array_attribute(x: View, name: str, value: Any) -> None:
    if name in ("real", "imag", "flat"):
        return array_attribute(x, name).write((...,), plain(value))
    if name != "shape" or x.buffer.is_outside or this_run().is_older(x.born) or x.buffer.aliases:
        raise refusal(f"this array's {name} cannot be set here. Make a new one, as reshape does.")
    vars(x).update(vars(x.reshaped(array_method(x, "reshape", value).shape)))
    return None


def updater(place: Items | Attributes, key: Any) -> Callable[[str, Any], None]:
    """The first half of `x[key] += y`, which comes before `y` is evaluated."""
    old = place[key]

    def update(name: str, value: Any) -> None:
        if Choice in (type(place.owner), type(key)) and not isinstance(old, NUMBERS):
            return _by_cases(lambda x, k: updater(type(place)(x), k)(name, value), place.owner, key)
        new = in_place(name, old, value)
        is_copy = (
            isinstance(place.owner, View) and getattr(new, "buffer", 0) is not place.owner.buffer
        )
        if is_copy or new is not old or not isinstance(new, View):
            place[key] = new
        return None

    return update


def _give_views_operators() -> None:
    """For code that is not converted, such as `sorted` and a dataclass's `__eq__`."""

    def define(name: str, method: Callable[..., object]) -> None:
        setattr(View, f"__{name}__", lambda *args, **kwargs: method(*args, **kwargs))

    for name in (*_BINARY, *COMPARISONS):
        define(name, functools.partial(binary, name))
    for name in _BINARY:
        define(f"r{name}", lambda b, a, name=name: binary(name, a, b))
        define(f"i{name}", functools.partial(in_place, name))
    for name in ("neg", "pos", "invert", "abs"):
        define(name, functools.partial(unary, name))
    for name, convert in (("bool", bool), ("int", int), ("float", float), ("repr", repr)):
        define(name, lambda x, convert=convert: convert(np.asarray(x)))
    define("index", lambda x: operator.index(np.asarray(x)))
    define("array", lambda x, dtype=None, copy=None: np.array(x.read(), dtype))
    define("len", lambda x: len(x.read()))
    define("iter", lambda x: (item(x, row) for row in range(len(x))))
    define("getitem", item)
    define("setitem", lambda x, index, value: Items(x).__setitem__(index, value))
    define(
        "getattr",
        lambda x, name: (
            object.__getattribute__(x, name) if name[0] == "_" else array_attribute(x, name)
        ),
    )
    define("copy", View.copy_of)
    define("deepcopy", lambda x, memo: x.copy_of())
    define(
        "array_function",
        lambda _, function, types, args, kwargs: call_numpy(function, args, kwargs),
    )
    define(
        "array_ufunc",
        lambda _, ufunc, how, *args, **kwargs: call_numpy(
            ufunc if how == "__call__" else getattr(ufunc, how), args, kwargs
        ),
    )
    View.__hash__ = None  # type: ignore[assignment, method-assign]


_give_views_operators()
