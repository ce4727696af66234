"""What callers read: the C header and the Fortran module."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ferrule.export.functions import Argument, Function

# Fortran has no unsigned integers, so those keep their bits in signed ones. Nor has either float16.
_TYPES = {
    "bool": ("bool", "logical(c_bool)"),
    **{f"int{n}": (f"int{n}_t", f"integer(c_int{n}_t)") for n in (8, 16, 32, 64)},
    **{f"uint{n}": (f"uint{n}_t", f"integer(c_int{n}_t)") for n in (8, 16, 32, 64)},
    "float16": ("uint16_t", "integer(c_int16_t)"),
    "float32": ("float", "real(c_float)"),
    "float64": ("double", "real(c_double)"),
    "complex64": ("float", "complex(c_float_complex)"),
    "complex128": ("double", "complex(c_double_complex)"),
}
_LONGEST_COMMENT = 100  # Fortran's lines are limited


def prototype(library: str, function: Function) -> str:
    def declared(x: Argument) -> str:
        if x.type is None:
            return f"int64_t {x.name}"
        return f"{'const ' * (x in function.inputs)}{_TYPES[x.type.dtype.name][0]} *{x.name}"

    arguments = ", ".join(map(declared, function.arguments)) or "void"
    return f"int {library}_{function.name}({arguments})"


def _comment(x: Argument) -> str:
    """Names and keys come from users, so nothing stays that could end or continue a comment."""
    text = f"{x.name}: {x.meaning}" + (f", {x.type}" if x.type else "")
    return re.sub(r"[^\w ,.:()\[\]'+-]", " ", text, flags=re.ASCII)[:_LONGEST_COMMENT]


def header(library: str, functions: Sequence[Function], processor: str) -> str:
    declarations = [
        "\n".join(["/*", *(f" * {_comment(x)}" for x in each.arguments), " */"])
        + f"\n{prototype(library, each)};\n"
        for each in functions
    ]
    return f"""\
/*
 * lib{library}, made by Ferrule for the processor {processor}.
 *
 * Arrays are contiguous and row-major, and a complex number is its two parts in turn. A result must
 * not overlap another argument. Each function returns 0, or else a status; its results are then
 * undefined. Any number of threads may call at once.
 */
#ifndef FERRULE_LIBRARY_{library}
#define FERRULE_LIBRARY_{library}

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{chr(10).join(declarations)}
/* What a status means. The text is never to be freed. */
const char *{library}_error(int status);

/* How many threads share a loop from now on. This waits for the calls that are under way. */
int {library}_set_threads(int count);

#ifdef __cplusplus
}}
#endif
#endif
"""


def _interface(library: str, function: Function) -> str:
    name = f"{library}_{function.name}"
    lines = [f"function {name}( &", *(f"    {x.name}, &" for x in function.arguments)]
    lines[-1] = lines[-1].replace(", &", " &")
    lines += [f'    ) bind(c, name="{name}") result(status)', "  import"]
    for x in function.arguments:
        lines.append(f"  ! {_comment(x)}")
        if x.type is None:
            lines.append(f"  integer(c_int64_t), value :: {x.name}")
        else:
            intent, shape = "in" if x in function.inputs else "out", "(*)" * bool(x.type.shape)
            lines.append(f"  {_TYPES[x.type.dtype.name][1]}, intent({intent}) :: {x.name}{shape}")
    return "".join(
        f"    {line}\n" for line in [*lines, "  integer(c_int) :: status", "end function"]
    )


def fortran_module(library: str, functions: Sequence[Function]) -> str:
    return f"""\
! lib{library}, made by Ferrule. Each function returns 0, or else a status.
! Shapes are given in NumPy's order: float64[2, 3] is real(c_double) :: a(3, 2) here.
module {library}
  use, intrinsic :: iso_c_binding
  implicit none

  interface
{"".join(_interface(library, function) for function in functions)}\
    function {library}_set_threads(count) &
        bind(c, name="{library}_set_threads") result(status)
      import
      integer(c_int), value :: count
      integer(c_int) :: status
    end function
  end interface

contains

  ! What a status means.
  function {library}_error(status) result(text)
    integer(c_int), intent(in) :: status
    character(:), allocatable :: text
    character(kind=c_char), pointer :: letters(:)
    interface
      function message(status) &
          bind(c, name="{library}_error")
        import
        integer(c_int), value :: status
        type(c_ptr) :: message
      end function
    end interface
    call c_f_pointer(message(status), letters, [huge(0)])
    text = ""
    do while (letters(len(text) + 1) /= c_null_char)
      text = text // letters(len(text) + 1)
    end do
  end function

end module
"""
