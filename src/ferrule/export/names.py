"""Names that C, C++ and Fortran all take: of a library, its functions and their arguments."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable

from ferrule.core.source import located
from ferrule.jitting.stages import Lowered
from ferrule.system.libraries import c_library
from ferrule.tree_util import keystr, leaf_paths

OWN_FUNCTIONS = "error", "set_threads"
_LONGEST_IN_FORTRAN = 63
_LONGEST_ARGUMENT = 40
# Keywords of C and C++, the usual macros and types, and what Fortran's iso_c_binding may hold.
_RESERVED = re.compile(
    r"""align(as|of)|(and|not|or|xor)(_eq)?|asm|assert|auto|bit(and|or)|bool|break|case|catch|char
    |class|co_(await|return|yield)|compl|complex|concept|const|const(eval|expr|init)|continue
    |decltype|default|delete|do|double|else|enum|errno|explicit|export|extern|false|float|for|friend
    |goto|i386|if|imaginary|inline|int|linux|long|mutable|namespace|new|noexcept|noreturn|nullptr
    |operator|private|protected|public|register|requires|restrict|return|short|signed|sizeof|static
    |static_assert|std(in|out|err)|struct|switch|template|this|thread_local|throw|true|try
    |type(def|id|name|of|of_unqual)|union|unix|unsigned|using|virtual|void|volatile|while
    |(const|dynamic|reinterpret|static)_cast|(u?int(\d+|ptr|max)|w?char\d*|size|ptrdiff)_t
    |c_(int|float|double|bool|char|ptr|null|long|short|size|f_|fun|loc|assoc)\w*""",
    re.VERBOSE,
)


def require_names(library: str, keys: Iterable[str], runtime: str) -> None:
    """`runtime` is the C beside which the functions are defined."""
    keys = list(keys)
    for each in (library, *keys):
        if not (isinstance(each, str) and re.fullmatch(r"[A-Za-z]\w*", each, re.ASCII)):
            raise ValueError(
                located(
                    f"{each!r} is not a name in C and Fortran. Start with a letter, and go on with "
                    "letters, digits and underscores."
                )
            )
    taken: set[str] = set()
    for name in (f"{library}_{key}" for key in (*OWN_FUNCTIONS, *keys)):
        if len(name) > _LONGEST_IN_FORTRAN:
            cause = f"is longer than the {_LONGEST_IN_FORTRAN} letters that Fortran allows"
        elif name.lower() in taken:
            cause = "is taken by another of the library's functions, in Fortran, which ignores case"
        elif (
            _RESERVED.fullmatch(name.lower())
            or library.lower() == "iso_c_binding"
            or re.search(rf"\b{name}\b", runtime)
            or hasattr(c_library(), name)
        ):
            cause = "is taken by C, Fortran or their libraries"
        else:
            taken.add(name.lower())
            continue
        raise ValueError(located(f"{name} {cause}. Choose another name."))


class Names:
    """Those of one scope, which are distinct even to Fortran."""

    def __init__(self, *taken: str) -> None:
        self._taken = set(map(str.lower, taken))

    def new(self, *words: str) -> str:
        """As like the `words` as it can be. Capitals could be the caller's macros."""
        stem = "_".join(re.findall("[a-z0-9]+", " ".join(words).lower()))[:_LONGEST_ARGUMENT]
        if not stem[:1].isalpha() or _RESERVED.fullmatch(stem):
            stem = f"arg_{stem}"
        name, count = stem, 1
        while name in self._taken:
            name = f"{stem}_{(count := count + 1)}"
        self._taken.add(name)
        return name


def input_paths(lowered: Lowered) -> list[str]:
    """Each leaf of the arguments as the function would write it, such as `state['u']`."""
    try:
        parameters = inspect.signature(lowered.function).parameters.values()
    except (TypeError, ValueError):
        parameters = inspect.Signature().parameters.values()
    known = dict(enumerate(x.name for x in parameters if x.kind < x.VAR_POSITIONAL))
    keys = (path[1] for path in lowered.in_tree.paths())
    names = (known.get(key, f"in{key}") if isinstance(key, int) else key for key in keys)
    paths = (keystr(path[2:]) for path in leaf_paths(lowered.in_tree))
    return [name + path for name, path in zip(names, paths, strict=True)]
