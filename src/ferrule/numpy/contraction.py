"""`einsum`: a product in index notation, done as one `dot_general` for each pair of operands."""

from __future__ import annotations

import functools
import string
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Dim, Size
from ferrule.core.source import located
from ferrule.core.types import as_dtype
from ferrule.numpy.arguments import PrecisionLike, as_integer, check_precision, numpy_function
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.matrices import diagonal
from ferrule.numpy.promotion import promote
from ferrule.numpy.reductions import sum
from ferrule.primitives.checks import shape_error
from ferrule.primitives.products import Rounding
from ferrule.primitives.size_checks import conformed, is_symbolic

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_FIRST_SPARE_LETTER = 0x4E00  # the axes under an ellipsis get letters that no user can write
_ASSUMED_SYMBOLIC_SIZE = 1000  # steers the order of the products, never their result

# How to order the products: the name of one of opt_einsum's strategies, or a path.
Strategy: TypeAlias = bool | str | Sequence[str | Sequence[int]]


class _Term(NamedTuple):
    """An array, and a letter for each of its axes."""

    array: Array
    letters: str


@numpy_function
def einsum(
    *operands: str | ArrayLike,
    optimize: Strategy = "auto",
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """A product in index notation, such as `einsum("ij,jk->ik", a, b)`.

    `optimize` chooses the order of the products: a strategy or a path of opt_einsum's, or False
    for left to right.
    """
    level = check_precision("einsum", precision)
    dtype = preferred_element_type if dtype is None else dtype
    subscripts, values = _separate(operands)
    arrays = promote(*map(to_array, values))
    if dtype is not None:
        arrays = [cast(x, as_dtype(dtype)) for x in arrays]
    inputs, output = _parse(subscripts, [x.ndim for x in arrays])
    if is_symbolic(*(x.shape for x in arrays)):
        pairs = list(zip(arrays, inputs, strict=True))
        forms = {c: n for x, text in pairs for c, n in zip(text, x.shape, strict=True) if n != 1}
        arrays = [conformed(x, [forms.get(c, 1) for c in text]) for x, text in pairs]
    sizes = _sizes(list(map(_Term, arrays, inputs)))
    terms = [_simplified(term, sizes) for term in map(_Term, arrays, inputs)]
    for step in _order([term.letters for term in terms], output, sizes, optimize):
        chosen = [terms[n] for n in sorted(step)]
        terms = [term for n, term in enumerate(terms) if n not in step]
        while len(chosen) > 1:
            needed = output + "".join(term.letters for term in terms + chosen[2:])
            chosen[:2] = [_contract(chosen[0], chosen[1], needed, level)]
        terms += chosen
    if len(terms) > 1:
        raise ValueError(located(f"the path {optimize} leaves out an operand. Add a step for it."))
    result = _summed(terms[0], output)
    return prims.transpose(result.array, [result.letters.index(letter) for letter in output])


def _separate(operands: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts and the arrays, from either of NumPy's two ways to give them."""
    if len(operands) < 2:
        raise ValueError(located('einsum needs subscripts and arrays, as in einsum("ii", a).'))
    if isinstance(operands[0], str):
        return operands[0], operands[1:]

    def spelled(labels: Sequence[Any]) -> str:
        if not all(n is ... or 0 <= as_integer(n, "a label") < len(_LETTERS) for n in labels):
            raise ValueError(located(f"einsum cannot use {labels}. Label axes from 0 to 51."))
        return "".join("..." if n is ... else _LETTERS[n] for n in labels)

    subscripts = ",".join(map(spelled, operands[1::2]))
    if len(operands) % 2:
        return f"{subscripts}->{spelled(operands[-1])}", operands[:-1:2]
    return subscripts, operands[::2]


def _parse(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A letter for every axis of each operand, and of the result."""

    def invalid(reason: str) -> ValueError:
        return ValueError(located(f"einsum cannot use {subscripts!r}: {reason}."))

    left, arrow, output = subscripts.replace(" ", "").partition("->")
    inputs = left.split(",")
    if not all(set(text.replace("...", "", 1)) <= set(_LETTERS) for text in [*inputs, output]):
        raise invalid("write each term as letters, with at most one ellipsis")
    if len(inputs) != len(ranks):
        raise invalid(f"write one term for each of the {len(ranks)} arrays")
    unnamed = [n - len(text.replace("...", "")) for text, n in zip(inputs, ranks, strict=True)]
    spare = "".join(chr(_FIRST_SPARE_LETTER + n) for n in range(max(unnamed)))
    for text, count, rank in zip(inputs, unnamed, ranks, strict=True):
        if count < 0 or (count and "..." not in text):
            raise invalid(f"give {text!r} one letter for each of its array's {rank} axes")
    if not arrow:
        output = "..." + "".join(letter for letter in _LETTERS if left.count(letter) == 1)
    if spare and "..." not in output:
        raise invalid("give the result an ellipsis too")
    output = output.replace("...", spare)
    if len(set(output)) < len(output) or not set(output) <= set(left + spare):
        raise invalid("give the result only letters that an operand has, each once")
    endings = (spare[len(spare) - count :] for count in unnamed)
    return [text.replace("...", end) for text, end in zip(inputs, endings, strict=True)], output


def _sizes(terms: Sequence[_Term]) -> dict[str, Size]:
    sizes: dict[str, Size] = {}
    for array, letters in terms:
        own: dict[str, Size] = {}
        for letter, size in zip(letters, array.shape, strict=True):
            known = sizes.get(letter, 1)
            if own.setdefault(letter, size) != size or (known != 1 and size not in (1, known)):
                raise shape_error(
                    f"einsum has sizes {known} and {size} for "
                    f"{letter if letter in _LETTERS else '...'}, in arrays of shapes "
                    f"{', '.join(str(term.array.shape) for term in terms)}. Make them equal."
                )
            sizes[letter] = size if known == 1 else known
    return sizes


def _simplified(term: _Term, sizes: dict[str, Size]) -> _Term:
    """`term` with no letter twice, and no axis of size 1 that stands for a longer one."""
    x, letters = term
    for letter in dict.fromkeys(letters):
        while letters.count(letter) > 1:
            first = letters.index(letter)
            x = diagonal(x, 0, first, letters.index(letter, first + 1))
            letters = letters.replace(letter, "", 2) + letter
    letters = "".join(c for c, size in zip(letters, x.shape, strict=True) if size == sizes[c])
    return _Term(prims.reshape(x, [sizes[letter] for letter in letters]), letters)


def _order(
    inputs: Sequence[str], output: str, sizes: dict[str, Size], optimize: Strategy
) -> Sequence[Sequence[int]]:
    """Which terms to multiply at each step; their product joins the end of the list."""
    if len(inputs) <= 2 or optimize is False:
        return [range(len(inputs))]
    if isinstance(optimize, (list, tuple)):
        optimize = tuple(tuple(step) for step in optimize if step != "einsum_path")
    assumed = {c: _ASSUMED_SYMBOLIC_SIZE if isinstance(n, Dim) else n for c, n in sizes.items()}
    shapes = tuple(tuple(assumed[letter] for letter in letters) for letters in inputs)
    return _best_path(f"{','.join(inputs)}->{output}", shapes, optimize)


@functools.lru_cache(maxsize=256)
def _best_path(
    subscripts: str, shapes: tuple[tuple[int, ...], ...], optimize: Strategy
) -> Sequence[Sequence[int]]:
    import opt_einsum

    try:
        return opt_einsum.contract_path(subscripts, *shapes, shapes=True, optimize=optimize)[0]
    except (KeyError, IndexError):
        raise ValueError(
            located(f'einsum cannot use optimize={optimize!r}. Try "auto" or "greedy".')
        ) from None


def _summed(term: _Term, needed: str) -> _Term:
    """`term` summed over the letters that are not `needed`."""
    x, letters = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in needed]
    return _Term(sum(x, axes, x.dtype) if axes else x, "".join(c for c in letters if c in needed))


def _contract(left: _Term, right: _Term, needed: str, precision: Rounding) -> _Term:
    left, right = _summed(left, needed + right.letters), _summed(right, needed + left.letters)
    shared = [letter for letter in left.letters if letter in right.letters]
    batch = [letter for letter in shared if letter in needed]
    summed = [letter for letter in shared if letter not in needed]
    free = [letter for letter in left.letters + right.letters if letter not in shared]

    def axes(letters: Sequence[str]) -> list[list[int]]:
        return [[term.letters.index(letter) for letter in letters] for term in (left, right)]

    product = prims.dot_general(left.array, right.array, axes(summed), axes(batch), precision)
    return _Term(product, "".join(batch + free))
