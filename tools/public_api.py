"""Add the names that the manual newly shows, with their signatures, to tests/public_api.txt.

    python tools/public_api.py

A line that is there already is never changed, since programs rely on it. When a function gains an
optional argument, edit its line by hand.
"""

import enum
import functools
import inspect
import re
from pathlib import Path

import numpy as np

import ferrule

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests" / "public_api.txt"
# Attributes of public classes that serve Ferrule's own layers, and may change.
INTERNAL = {"heard", "type", "weak"}


def namespaces():
    """The modules that a user can reach through names that are public."""
    found, pending = {}, [("ferrule", ferrule), ("ferrule.mpi", ferrule.mpi)]
    while pending:
        path, module = pending.pop()
        found[path] = module
        members = ((name, getattr(module, name)) for name in module.__all__)
        pending += [
            (f"{path}.{name}", member)
            for name, member in members
            if inspect.ismodule(member) and hasattr(member, "__all__")
            if member.__name__.startswith("ferrule.")
        ]
    return dict(sorted(found.items()))


def public_members(module):
    names = {*module.__all__, *getattr(module, "_LAZY_NAMES", ())}
    members = {name: getattr(module, name) for name in sorted(names, key=alphabetical)}
    return {name: member for name, member in members.items() if not inspect.ismodule(member)}


def alphabetical(name):
    return name.lower(), name


class _Shown(str):
    def __repr__(self):
        return str(self)


def _default(value):
    """Plain values are shown; the text of any other may differ from process to process."""
    if value is inspect.Parameter.empty or isinstance(value, (type(None), int, float, str, tuple)):
        return value
    return _Shown(value.__name__ if isinstance(value, (type, np.ufunc)) else "...")


def signature(member):
    """The arguments, without annotations; nothing for a value, or what another package defines."""
    is_ours = (getattr(member, "__module__", None) or "").startswith("ferrule")
    if not callable(member) or not is_ours or isinstance(member, ferrule.Primitive):
        return ""
    if isinstance(member, enum.EnumType):  # its arguments are Python's, and differ by version
        return ""
    try:
        parameters = inspect.signature(member).parameters.values()
    except ValueError:
        return ""
    plain = [p.replace(annotation=p.empty, default=_default(p.default)) for p in parameters]
    return str(inspect.Signature(plain))


def _methods(cls):
    """Those that a class adds. What it inherits or overrides is its base's, public or not."""
    inherited = {name for base in cls.__bases__ for name in dir(base)}
    names = {name for name in vars(cls).keys() - inherited if name[0] != "_"} - INTERNAL
    return {name: getattr(cls, name) for name in sorted(names)}


def _is_shown(cls, method):
    """Whether a page of the manual names both."""
    names = [re.compile(rf"\b{cls}\b"), re.compile(rf"([.`]|def ){method}\b")]
    return any(all(name.search(page) for name in names) for page in _manual())


@functools.cache
def _manual():
    pages = (ROOT / "docs").rglob("*.md")
    return [page.read_text() for page in pages if page.name != "architecture.md"]


def current():
    """The signature of each name and method that the manual shows, by its full name."""
    members = {
        f"{path}.{name}": member
        for path, module in namespaces().items()
        for name, member in public_members(module).items()
    }
    members["ferrule.Array.at[]"] = type(ferrule.numpy.zeros(1).at[0])
    for name, cls in list(members.items()):
        if inspect.isclass(cls) and cls.__module__.startswith("ferrule"):
            shown_as = name.rpartition(".")[2].removesuffix("[]")
            methods = _methods(cls).items()
            members |= {f"{name}.{key}": each for key, each in methods if _is_shown(shown_as, key)}
    del members["ferrule.Array.at[]"]
    return {name: signature(member) for name, member in members.items()}


def pinned():
    parts = (line.partition("(") for line in PINNED.read_text().splitlines())
    return {name: bracket + rest for name, bracket, rest in parts}


if __name__ == "__main__":
    lines = sorted(name + arguments for name, arguments in (current() | pinned()).items())
    PINNED.write_text("\n".join(lines) + "\n")
