"""One call of a converted function: what it has made, and so may change, each as a cell."""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import CellType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

from ferrule import Array
from ferrule.errors import ConcretizationError, located
from ferrule.extend import Size, current_source
from ferrule.frontends.cells import Builder, Cell, now

T = TypeVar("T")
Classes: TypeAlias = tuple[type, ...]
DRAW_FIRST = "Draw the numbers beforehand, as one array, or use ferrule.random."
UNSET = object()  # what a variable holds before it is assigned


class ConversionError(ConcretizationError):
    """Python would give a result here, but a compiled program cannot."""


def refusal(message: str) -> ConversionError:
    return ConversionError(located(message))


class Unusable:
    """Stands in a variable or a container for what is no value. Any use of it raises."""

    reason: str

    def refuse(self, *arguments: object) -> NoReturn:
        raise refusal(self.reason)

    __bool__ = __eq__ = __hash__ = __repr__ = __len__ = __iter__ = __array__ = refuse


class Lost(Unusable):
    """A value that depends on the path taken in a way that no array can express."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class LostItems(Lost):
    """As the first item of a list, says that even its length is lost."""


class Maybe(Unusable):
    """It is `value` if `is_set`, which is traced, and `otherwise` unset or None."""

    def __init__(self, name: str, value: object, is_set: Array, otherwise: object = UNSET) -> None:
        self.value, self.is_set, self.otherwise = value, is_set, otherwise
        self.reason = (
            f"{name} is None on some paths. Use it only where `is not None` holds."
            if otherwise is None
            else f"{name} is set on some paths only. Give it a value before the branch or loop."
        )


class Choice(Unusable):
    """One of some strings, functions or objects, at a traced `index`."""

    reason = (
        "this is one of several strings or objects, as a traced branch decides, so it can only be "
        "compared, called, printed, indexed or used as a key. Keep a number instead."
    )

    def __init__(self, options: Sequence[object], index: Array) -> None:
        self.options, self.index = options, index


class NotConstant(BaseException):
    """Ends an attempt to run a loop in Python. The user's handlers must not catch it."""


class Run(Builder):
    """The builder of one call. Whatever it did not see being made comes from outside."""

    def __init__(self, runtime: object = None) -> None:
        super().__init__()
        self.runtime = runtime
        self.operations = 0  # on traced values, so far
        self.constant_steps: int | None = None  # left, while a loop is tried in Python
        self.copies = 1  # of the current statement, that unrolling short loops makes
        self.is_strict = False  # whether the innermost loop had better be peeled than lose a value
        self.checks_domains = True  # Numba's `math` gives NaN where Python's raises
        outer = current.get()
        # What each `try` or `with` around this statement catches; and see `catching`.
        self.handlers: dict[object, Classes] = dict(outer.handlers) if outer else {}
        self.section: object = None
        self.mixed: dict[int, tuple[Array, Any]] = outer.mixed if outer else {}  # see that module
        self.random_state: object = None  # stands for NumPy's global one, once that is seeded
        self.traced_generators: dict[int, Array] = {}  # their states, by their ids
        self.capacities: dict[Size, int] = {}  # of the lengths that depend on values
        self.variables: dict[int, Variable] = {}
        self.cells: dict[tuple[int, type], Any] = {}  # by the id of the object that each keeps
        self._births: dict[int, tuple[object, int]] = {}

    def count_operation(self) -> None:
        if self.constant_steps is not None:
            raise NotConstant
        self.operations += 1

    @property
    def is_trying(self) -> bool:
        """Whether this statement has a handler around it, and so no check may be skipped."""
        return any(self.handlers.values())

    def is_handled(self, kind: type[BaseException]) -> bool:
        """Whether a handler may catch an exception that is known to be of this class."""
        classes = [each for clauses in self.handlers.values() for each in clauses]
        return any(issubclass(kind, each) or kind is BaseException for each in classes)

    @contextlib.contextmanager
    def setting(self, name: str, value: object) -> Iterator[None]:
        old = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, old)

    def made(self, value: T) -> T:
        self._births.setdefault(id(value), (value, now()))
        return value

    def disown(self, value: object) -> None:
        """Refuse all later writes to `value`."""
        self._births.pop(id(value), None)
        if cell := self.cells.get((id(value), Items)):
            cell.is_outside = True

    def require_current(self, value: T) -> T:
        """For code that is not converted, to which a generator would show an old state."""
        if id(value) in self.traced_generators:
            raise refusal(f"this generator has drawn in a compiled loop or branch. {DRAW_FIRST}")
        return value

    def birth(self, value: object) -> int | None:
        return self._births.get(id(value), (None, None))[1]

    def contents(self, kind: type[T], owner: object) -> T:
        """The cell for the `Items` or the `Fields` of an object."""
        if (key := (id(owner), kind)) not in self.cells:
            self.cells[key] = kind(self, owner)  # type: ignore[call-arg]
        return self.cells[key]

    def require_own(self, value: object, action: str, fix: str) -> None:
        """For an action that changes hidden state in `value`, which no loop or branch can carry."""
        if (born := self.birth(value)) is None:
            raise refusal(f"{action} changes an object from outside the function. {fix}")
        if self.is_older(born):
            raise refusal(f"{action} cannot be part of a compiled loop or branch. {fix}")


current: ContextVar[Run | None] = ContextVar("current", default=None)


def this_run() -> Run:
    """Outside any, as for a closure that was returned, everything is from outside."""
    return current.get() or Run()


class Variable(Cell):
    """One of Python's own closure cells."""

    def __init__(self, run: Run, name: str, cell: CellType) -> None:
        super().__init__(run)
        self.name, self._cell = name, cell

    def load(self) -> object:
        try:
            return self._cell.cell_contents
        except ValueError:
            return UNSET

    def store(self, value: object) -> None:
        self._cell.cell_contents = value
        if value is UNSET:
            del self._cell.cell_contents


def closure_of(function: Callable[[], object]) -> Iterable[tuple[str, CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


class Mutable(Cell):
    """Memory that several names may share.

    Its `aliases` share that memory on some paths only. That does no harm until one is written to,
    which leaves the others without a known value.
    """

    builder: Run
    noun: str

    def __init__(self, run: Run, value: object, born: int | None) -> None:
        super().__init__(run, value, -1 if born is None else born)
        self.is_outside = born is None
        self.aliases: weakref.WeakSet[Mutable] = weakref.WeakSet()

    def may_alias(self, others: Iterable[Mutable]) -> None:
        for other in others:
            self.aliases.add(other)
            other.aliases.add(self)

    def prepare_write(self) -> None:
        run, aliases = this_run(), list(self.aliases)
        for each in (self, *aliases):
            if each.is_outside or each.builder is not run:
                raise refusal(
                    f"this writes to {self.noun} that {'comes' if each is self else 'may come'} "
                    "from outside the function, as an argument, a global or a variable around a "
                    "callback does. Copy it, change the copy, and return that."
                )
        self.touch()
        for alias in aliases:
            alias.invalidate(
                f"this reads {alias.noun} that the write at {current_source()} may have changed: "
                "whether the two share memory depends on a traced branch or loop, or on how NumPy "
                "lays them out. Use .copy() where one is made from the other, or put in a list."
            )

    def invalidate(self, reason: str) -> None:
        self.value = Lost(reason)


class Contents(Mutable):
    """What a Python object holds. Its value is a shallow copy of that."""

    def __init__(self, run: Run, owner: Any) -> None:
        super().__init__(run, None, run.birth(owner))
        self.owner, self.noun = owner, f"an object of type {type(owner).__name__}"

    def invalidate(self, reason: str) -> None:
        old = self.load()
        is_table = isinstance(old, dict)
        self.value = dict.fromkeys(old, Lost(reason)) if is_table else [LostItems(reason)]


CONTAINERS = (list, dict, set, deque)


class Items(Contents):
    def load(self) -> list[object] | dict[object, object]:
        return dict(self.owner) if isinstance(self.owner, dict) else list(self.owner)

    def store(self, value: Any) -> None:
        self.owner.clear()
        if isinstance(self.owner, dict):
            for key, item in value.items():
                self.owner[key] = item
        else:
            (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(value)


class Fields(Contents):
    def load(self) -> dict[str, object]:
        return fields_of(self.owner)

    def store(self, value: dict[str, object]) -> None:
        for name in self.load().keys() - value.keys():
            object.__delattr__(self.owner, name)
        slots = _slots(type(self.owner))
        for name, field in value.items():
            if name in slots:
                slots[name].__set__(self.owner, field)
            else:
                vars(self.owner)[name] = field


def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    members = (
        item for each in cls.__mro__ if "__slots__" in vars(each) for item in vars(each).items()
    )
    return {name: slot for name, slot in members if isinstance(slot, MemberDescriptorType)}


def fields_of(owner: object) -> dict[str, object]:
    slots = {name: getattr(owner, name, UNSET) for name in _slots(type(owner))}
    return {k: v for k, v in slots.items() if v is not UNSET} | getattr(owner, "__dict__", {})


def blank(cls: Any) -> Any:
    """An instance with nothing in it."""
    return cls.__new__(cls)


def is_plain_object(value: object) -> bool:
    """Whether its attributes are all that there is to it."""
    cls = type(value)
    is_plain = cls is SimpleNamespace or (cls.__new__ is object.__new__ and cls is not object)
    return is_plain and not cls.__module__.startswith(("ferrule.", "scipy."))


class Changes(NamedTuple):
    """The variables that a statement assigns: those that are read afterwards, and the others."""

    live: list[Variable]
    dead: list[Variable]

    @staticmethod
    def of(*functions: Callable[[], object] | None) -> Changes:
        known = this_run().variables
        return Changes(
            *([known[id(cell)] for _, cell in closure_of(f)] if f else [] for f in functions)
        )

    def tracked(self, body: Callable[..., T]) -> Callable[..., T]:
        """`body`, as the builder should run it."""

        def run_body(*arguments: object) -> T:
            for variable in (*self.live, *self.dead):
                variable.touch()
            result = body(*arguments)
            self.clear_dead()
            return result

        return run_body

    def clear_dead(self) -> None:
        for variable in self.dead:
            variable.value = UNSET
