"""The interfaces of Fortran procedures, read from the symbol tables of gfortran and flang."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ferrule.errors import located


class Dummy(NamedTuple):
    """A dummy argument or a result. Each of its `extents` is a number, ":" or else "*"."""

    name: str
    type: str
    kind: int
    extents: tuple[str, ...]
    attributes: frozenset[str]

    @property
    def itemsize(self) -> int:
        return self.kind * (2 if self.type == "complex" else 1)

    @property
    def declaration(self) -> str:
        return "character(*)" if self.type == "character" else f"{self.type}({self.kind})"

    @property
    def may_change(self) -> bool:
        return self.attributes.isdisjoint({"in", "value"})

    def __str__(self) -> str:
        shape = f"({','.join(self.extents)})" if self.extents else ""
        return f"{self.declaration if self.kind else self.type} {self.name}{shape}"


class Procedure(NamedTuple):
    """`label` is its name in C, if it is `bind(c)`."""

    name: str
    module: str | None
    label: str | None
    dummies: list[Dummy]
    result: Dummy | None

    def __str__(self) -> str:
        kind = f"{self.result.declaration} function" if self.result else "subroutine"
        return f"{kind} {self.name}({', '.join(map(str, self.dummies))})"


def find(procedures: Sequence[Procedure], symbol: str) -> Procedure:
    found = [
        x
        for x in procedures
        if symbol == x.label or symbol.lower() in (x.name, f"{x.module}.{x.name}")
    ]
    if len(found) == 1:
        return found[0]
    names = [f"{x.module}.{x.name}" if x.module else x.name for x in found or procedures]
    raise LookupError(
        located(
            f"the Fortran source has {'more than one' if found else 'no'} procedure {symbol!r}. "
            f"Name one of: {', '.join(names[:30]) or '(it defines none)'}."
        )
    )


# --- Reading the compilers' tables of symbols


def _scopes(dump: str, heading: str) -> Iterator[tuple[int, str, str]]:
    """The depth, the name and the text of each scope."""
    parts = re.split(rf"(?m)^( *){heading}([\w$]+)", dump)
    return zip((len(x) // 2 for x in parts[1::3]), parts[2::3], parts[3::3], strict=True)


def _dummy(name: str, type: str, extents: Sequence[str], attributes: str) -> Dummy:
    words = frozenset(re.findall(r"[\w-]+", attributes.lower()))  # IN-NAMELIST is no intent(in)
    found = re.match(r"(real|integer|complex|logical)\W(\d+)|character", type.lower())
    if words & {"procedure", "procentity", "subprogram"} and "dummy" in words:
        return Dummy(name, "procedure", 0, (), words)
    if found is None:
        return Dummy(name, "type(...)", 0, tuple(extents), words)
    return Dummy(name, found[1] or "character", int(found[2] or 1), tuple(extents), words)


def _extent(lower: str, upper: str) -> str:
    bounds = [re.fullmatch(r"(-?\d+)(_\d)?", x) for x in (lower, upper)]
    return str(int(bounds[1][1]) - int(bounds[0][1]) + 1) if bounds[0] and bounds[1] else "*"


def from_gfortran(dump: str) -> list[Procedure]:
    """From the output of `-fdump-fortran-original`."""

    def field(entry: str, name: str) -> str:
        return next(iter(re.findall(rf"{name} ?: ?(.*)", entry)), "").strip()

    def dummy(name: str, entry: str) -> Dummy:
        rank, _, kind, *bounds = field(entry, "Array spec")[1:-1].split() or ["0", "", ""]
        extents = [":" if kind in ("AS_ASSUMED_SHAPE", "AS_DEFERRED") else "*"] * int(rank)
        if kind == "AS_EXPLICIT" and len(bounds) == 2 * int(rank):
            extents = list(map(_extent, bounds[::2], bounds[1::2]))
        attributes = field(entry, "attributes") + " pointer" * (kind == "AS_ASSUMED_RANK")
        return _dummy(name, field(entry, "type spec")[1:], extents, attributes)

    procedures, module, outer = [], None, {}
    for depth, name, text in _scopes(dump, "procedure name = "):
        parts = re.split(r"symtree: '([^']*)'", re.split(r"(?m)^ *code:$", text)[0])
        table = dict(zip(parts[1::2], parts[2::2], strict=True))
        if depth == 0:
            outer = table
            module = name if "(MODULE" in table.get(name, "") else None
        entry = outer.get(name, "")
        attributes = field(entry, "attributes")
        if depth == bool(module) and "PROCEDURE" in attributes and name[0] != "_":
            result = field(entry, "result") or name
            procedures.append(
                Procedure(
                    name,
                    module,
                    field(entry, "binding_label").strip("' ") or None,
                    [dummy(x, table.get(x, "")) for x in field(entry, "Formal arglist").split()],
                    dummy(result, entry if result == name else table[result])
                    if "FUNCTION" in attributes
                    else None,
                )
            )
    return procedures


def from_flang(dump: str) -> list[Procedure]:
    """From the output of `-fdebug-dump-symbols`."""

    def dummy(name: str, entry: str) -> Dummy:
        attributes, _, rest = entry.partition(" type: ")
        shape, count = rest.partition(" shape: ")[2], 1
        while count:
            shape, count = re.subn(r"\([^()]*\)", "", shape)
        axes = [axis.partition(":") for axis in shape.split(",") if axis]
        extents = [_extent(lower, upper) if upper else ":" for lower, _, upper in axes]
        is_procedure = "ObjectEntity" not in attributes
        return _dummy(name, rest, extents, attributes + " procedure dummy" * is_procedure)

    def symbols(text: str, depth: int) -> dict[str, str]:
        return dict(re.findall(rf"(?m)^ {{{2 * depth + 2}}}([a-z][\w$]*)(.*)", text))

    # A procedure that is bind(c) and in no module has a scope around it, which stands for the file.
    dump = re.sub(r"(?m)^  Global scope: .*", "  Module scope: F18", dump)
    procedures, module, is_outer, outer, everything = [], None, False, {}, symbols(dump, 0)
    for depth, name, text in _scopes(dump, r"(?:Module|Subprogram) scope: "):
        if depth == 1:
            module = name if ": Module" in everything.get(name, "") else None
            is_outer = bool(module) or name == "F18"
            outer = symbols(text, 1) if is_outer else everything
        entry = outer.get(name, "")
        found = re.search(r": Subprogram (?!isInterface)(.*?) ?(?<!\w)\((.*)\)$", entry)
        if depth == 1 + is_outer and found and not (module or "").startswith("__"):
            table = symbols(text, depth)
            names = re.findall(r"([\w$*]+)(?:,|$)", re.sub(r"\([^()]*\)", "", found[2]))
            result, label = (
                re.search(x, found[1]) for x in (r"result:.* (\S+)", r"bindName:(\S+)")
            )
            procedures.append(
                Procedure(
                    name,
                    module,
                    label and label[1],
                    [dummy(x, table.get(x, "")) for x in names],
                    result and dummy(result[1], table[result[1]]),
                )
            )
    return procedures
