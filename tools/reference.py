"""Write docs/reference.md: what each public namespace has, and what of NumPy is missing.

python tools/reference.py
"""

import inspect
import textwrap
from pathlib import Path

import numpy as np
from public_api import INTERNAL, alphabetical, namespaces, public_members, signature

import ferrule

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

# NumPy's names that have no counterpart, by the reason. A name that is in no group and that
# Ferrule lacks is listed as not written.
LEFT_OUT = {
    "Arrays are immutable, and have no memory layout to choose": """
        asfortranarray broadcast copyto flatiter isfortran may_share_memory memmap nditer
        nested_iters putmask require shares_memory
    """,
    "Text, dates, objects, records and extended precision are not dtypes here": """
        busday_count busday_offset busdaycalendar bytes_ char character clongdouble complex256
        datetime64 datetime_as_string datetime_data flexible float128 frompyfunc is_busday isnat
        longdouble object_ rec recarray record str_ strings timedelta64 void
    """,
    "Files and printing: NumPy's own take a concrete `Array`, and `asarray` takes theirs": """
        array2string array_repr array_str base_repr binary_repr format_float_positional
        format_float_scientific fromfile fromregex fromstring genfromtxt loadtxt savetxt
        savez_compressed
    """,
    "Other array classes": "asmatrix bmat ma matrix poly1d polynomial",
    "The dtype of the result would depend on values": "emath real_if_close",
    "Replaced by `ferrule.random`": "random",
    "Other names for dtypes, and questions about them: NumPy's own serve": """
        False_ ScalarType True_ byte common_type dtypes little_endian long longlong min_scalar_type
        mintypecode sctypeDict short typecodes typename ubyte uintc ulong ulonglong ushort
    """,
    "About NumPy itself": """
        core ctypeslib exceptions f2py get_include getbufsize geterr geterrcall info lib setbufsize
        seterr seterrcall show_config show_runtime test testing typing ufunc
    """,
}
# Users meet these for the first time here. The others follow NumPy, SciPy or JAX.
DESCRIBED = {
    "ferrule",
    "ferrule.bridges",
    "ferrule.debug",
    "ferrule.export",
    "ferrule.errors",
    "ferrule.foreign",
    "ferrule.interpreters",
    "ferrule.mpi",
    "ferrule.science",
    "ferrule.science.fenics",
    "ferrule.testing",
}
# NumPy's versions differ in these, and the page must not.
VERSION_DEPENDENT = {"in1d", "minmax", "row_stack", "top_k", "trapz"}


def listed(names):
    ordered = sorted(names, key=alphabetical)
    return textwrap.fill(", ".join(f"`{name}`" for name in ordered), 100)


def described(members):
    for name, member in members.items():
        summary = " ".join(inspect.getdoc(member).split("\n\n")[0].split())
        yield f"- **`{name}{signature(member)}`**<br>\n  {summary}"


def missing(theirs, ours):
    names = getattr(theirs, "__all__", None) or dir(theirs)
    return {name for name in names if name[0] != "_" and not hasattr(ours, name)}


def what_numpy_has_more():
    absent = missing(np, ferrule.numpy) - VERSION_DEPENDENT
    rows = {reason: set(text.split()) for reason, text in LEFT_OUT.items()}
    rows = {
        reason: {name for name in names if not hasattr(ferrule.numpy, name)}
        for reason, names in rows.items()
    }
    rows["Not written"] = absent.difference(*rows.values()) | {
        f"{part}.{name}"
        for part in ("fft", "linalg")
        for name in missing(getattr(np, part), getattr(ferrule.numpy, part))
    }
    for reason, names in rows.items():
        if names:
            yield f"**{reason}.**\n{listed(names)}"


def page():
    parts = [
        "# Reference",
        "Every public name, and what NumPy has that Ferrule does not. `help()` says more of each.\n"
        "`python tools/reference.py` writes this page from the code.",
    ]
    for name, module in namespaces().items():
        if members := public_members(module):
            text = "\n".join(described(members)) if name in DESCRIBED else listed(members)
            parts += [f"## `{name}`", text]
    methods = {name for name in dir(ferrule.Array) if name[0] != "_"} - INTERNAL
    updates = {name for name in dir(ferrule.numpy.zeros(1).at[0]) if name[0] != "_"}
    parts += ["## `Array`", listed(methods), f"After `.at[index]`: {listed(updates)}"]
    parts += ["## What of NumPy is missing", *what_numpy_has_more()]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
