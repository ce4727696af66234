"""What callers read: the C header and the Fortran module."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence

from ferrule.export.functions import Argument, Function
from ferrule.export.names import Names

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


def _commented(text: str) -> str:
    """Names and keys come from users, so nothing stays that could end or continue a comment."""
    return re.sub(r"[^\w ,.:()\[\]'+*/=-]|/(?=\*)|(?<=\*)/", " ", text, flags=re.ASCII)


def _described(x: Argument) -> str:
    meanings = [str(x.type)] * bool(x.type) + [x.meaning] * (x.meaning != x.name)
    return _commented(f"{x.name}: {', '.join(meanings)}")[:_LONGEST_COMMENT]


def _declaration(function: Function) -> str:
    def declared(x: Argument) -> str:
        if x.type is None:
            return f"int64_t {x.name}"
        return f"{'' if x.is_result else 'const '}{_TYPES[x.type.dtype.name][0]} *{x.name}"

    comment = "".join(f" * {_described(x)}\n" for x in function.arguments)
    arguments = ", ".join(map(declared, function.arguments)) or "void"
    return f"/*\n{comment} */\nint {function.name}({arguments});\n\n"


def header(
    library: str, functions: Sequence[Function], processor: str, shared: str, needs: list[str]
) -> str:
    """`needs` are the linker's flags that go with the archive."""
    return f"""\
/*
 * lib{library}, made by Ferrule for the processor {processor}.
 * Link with {shared}, or with: lib{library}.a {_commented(" ".join(needs))}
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

{"".join(map(_declaration, functions))}\
/* What a status means, with the numbers of this thread's latest failure. Do not free the text. It
 * lasts until this thread asks again. */
const char *{library}_error(int status);

/* How many threads share a loop from now on. This waits for the calls that use them. */
int {library}_set_threads(int count);

#ifdef __cplusplus
}}
#endif
#endif
"""


def _interface(function: Function) -> str:
    names = textwrap.wrap(", ".join(x.name for x in function.arguments), _LONGEST_COMMENT)
    lines = [f"function {function.name}( &", *(f"    {line} &" for line in names)]
    lines += [f'    ) bind(c, name="{function.name}")', "  import"]
    for x in function.arguments:
        lines.append(f"  ! {_described(x)}")
        if x.type is None:
            lines.append(f"  integer(c_int64_t), value :: {x.name}")
        else:
            intent, shape = "out" if x.is_result else "in", "(*)" * bool(x.type.shape)
            lines.append(f"  {_TYPES[x.type.dtype.name][1]}, intent({intent}) :: {x.name}{shape}")
    lines += [f"  integer(c_int) :: {function.name}", "end function"]
    return "".join(f"    {line}\n" for line in lines)


def fortran_module(library: str, functions: Sequence[Function]) -> str:
    # Nothing in a module may have its name, so no intrinsic function is called either.
    count, status, text, letters, message, n = map(
        Names(library).new, ("count", "status", "text", "letters", "message", "n")
    )
    return f"""\
! lib{library}, made by Ferrule.
! Each function returns 0, or else a status; its results are then undefined.
! Shapes are given in NumPy's order: float64[2, 3] is real(c_double) :: a(3, 2) here.
module {library}
  use, intrinsic :: iso_c_binding
  implicit none

  interface
{"".join(map(_interface, functions))}\
    ! How many threads share a loop from now on.
    function {library}_set_threads({count}) &
        bind(c, name="{library}_set_threads")
      import
      integer(c_int), value :: {count}
      integer(c_int) :: {library}_set_threads
    end function
  end interface

contains

  ! What a status means.
  function {library}_error({status}) &
      result({text})
    integer(c_int), intent(in) :: {status}
    character(:), allocatable :: {text}
    character(kind=c_char), pointer :: {letters}(:)
    integer :: {n}
    interface
      function {message}({status}) &
          bind(c, name="{library}_error")
        import
        integer(c_int), value :: {status}
        type(c_ptr) :: {message}
      end function
    end interface
    call c_f_pointer({message}({status}), {letters}, [2**30])
    {text} = ""
    {n} = 1
    do while ({letters}({n}) /= c_null_char)
      {text} = {text} // {letters}({n})
      {n} = {n} + 1
    end do
  end function

end module
"""
