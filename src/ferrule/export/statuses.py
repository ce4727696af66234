"""A status and a message for each way that a function can fail.

Python words an error only when it happens, from the offending number. So a library asks for those
words in advance. Large numbers show the message's pattern, with holes that `runtime.c` fills, and a
small number that has other words gets a status of its own.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ferrule.backends.cpu.ir.statements import Check, HostCall, NativeCall
from ferrule.core.source import at_source
from ferrule.foreign.ordering import THREW
from ferrule.primitives.value_checks import MOST_CODES, ExampleComplaint, Raising, with_example

MOST_THREADS = 256
# In the order of the statuses in `runtime.c`.
_COMMON = (
    "The call succeeded.",
    "A size is negative, or makes an array too large to count.",
    "An array is a null pointer, or a result overlaps another argument.",
    "There is no memory for the function's scratch space.",
    "This processor lacks instructions that the library uses. Export it for an older processor.",
    f"The number of threads must be from 1 to {MOST_THREADS}.",
)
# A hole is one of these and then a number, which is added to the offender or the example.
_OFFENDER, _EXAMPLE = "\1", "\2"
_HOLE_BYTES = 20
_SMALL = (THREW, *range(-16, 64))
_UNKNOWN = "..."


class _Status(NamedTuple):
    text: str
    statement: int = -1
    offender: int | None = None  # None for any
    has_examples: bool = False


class Statuses:
    def __init__(self) -> None:
        self._all = list(map(_Status, _COMMON))
        self.statements = 0  # how many have been added

    def of_text(self, text: str) -> int:
        if (status := _Status(_plain(text))) not in self._all:
            self._all.append(status)
        return self._all.index(status)

    def of_raising(self, function: str, call: HostCall, raising: Raising) -> int:
        """Whatever in its message depends on values is left out."""
        texts, shapes = (
            {},
            [[n if isinstance(n, int) else 1 for n in x.shape] for x in call.operands],
        )
        line = f"{call.source}: "
        for value in (0, 1):
            pairs = zip(shapes, call.operands, strict=True)
            try:
                raising(*(np.full(shape, value, x.dtype) for shape, x in pairs))
            except BaseException as error:
                words = filter(None, (type(error).__name__, str(error).removeprefix(line)))
                texts[MOST_CODES * value] = _plain(
                    ": ".join(words)
                )  # far apart, so as to make no hole
        return self.of_text(f"{function}: {line}{_pattern(texts)}")

    def add(self, function: str, failed: Check | NativeCall) -> None:
        complaint = failed.axis if isinstance(failed, Check) else failed.function.error
        has_examples = isinstance(complaint, ExampleComplaint) and bool(complaint.batches)
        with at_source(failed.source):
            if isinstance(failed, NativeCall):
                texts = _texts(failed.function.error, _SMALL, _large(30, -1, 1))
            elif isinstance(complaint, ExampleComplaint):
                alone = dataclasses.replace(complaint, batches=())
                texts = _texts(alone, (x for x in _SMALL if x > 0), _large(23, 1))
            elif callable(complaint):
                texts = _texts(complaint, _SMALL, _large(62, -1, 1))
            else:
                where = f"axis {complaint}, which has size {failed.size}"
                texts = {None: f"index {_OFFENDER}+0 is out of range for {where}."}
        line = _plain(f"{failed.source}: ")
        for offender, text in texts.items():
            text = f"{function}: {line}{text.removeprefix(line)}"
            text = with_example(text, f"{_EXAMPLE}+0") if has_examples else text
            self._all.append(_Status(text, self.statements, offender, has_examples))
        self.statements += 1

    def source(self) -> str:
        """The macros that `runtime.c` makes its table from."""
        rows, longest = [], 0
        for text, statement, offender, has_examples in self._all:
            data = text.encode(errors="replace")
            holes = text.count(_OFFENDER) + text.count(_EXAMPLE)
            longest = max(longest, len(data) + _HOLE_BYTES * holes if holes else 0)
            escaped = "".join(f"\\{byte:03o}" for byte in data)  # since it holds users' text
            numbers = statement, offender is None, offender or 0, MOST_CODES * has_examples
            rows.append(f'{{"{escaped}", {", ".join(str(int(x)) for x in numbers)}}}')
        return f"#define LONGEST_MESSAGE {longest}\n#define STATUSES " + ", \\\n".join(rows)


def _plain(text: str) -> str:
    return re.sub(f"[\0{_OFFENDER}{_EXAMPLE}]", " ", text)


def _large(bits: int, *signs: int) -> list[int]:
    return [sign * (2**n + n) for n in (*range(8, bits, 8), bits) for sign in signs]


def _texts(
    complaint: Callable[[int], BaseException], small: Iterable[int], large: Iterable[int]
) -> dict[int | None, str]:
    """The words for each small number that has its own, and last for any other."""

    def ask(numbers: Iterable[int]) -> dict[int, str]:
        answers = {}
        for number in numbers:
            with contextlib.suppress(Exception):  # it may look in a table of the real failures
                answers[number] = _plain(str(complaint(number)))
        return answers

    def filled(number: int) -> str:
        return re.sub(rf"{_OFFENDER}([+-]\d+)", lambda hole: str(number + int(hole[1])), pattern)

    pattern = _pattern(ask(large))
    own = ((number, text) for number, text in ask(small).items() if text != filled(number))
    return dict([*own, (None, pattern)])


def _shared_start(lists: Sequence[list[str]]) -> list[str]:
    columns = itertools.takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False))
    return [words[0] for words in columns]


def _pattern(texts: dict[int, str]) -> str:
    """What the `texts` have in common, with a hole where each has its own number."""
    if len(texts) < 2:
        return f"a check failed, with the code {_OFFENDER}+0."
    split = [
        re.findall(r"-?[0-9]+(?:\.[0-9]+)?|[^\W0-9]+|.", text, re.DOTALL) for text in texts.values()
    ]
    if len(set(map(len, split))) > 1:
        start = _shared_start(split)
        end = _shared_start([words[len(start) :][::-1] for words in split])
        return "".join([*start, _UNKNOWN, *end[::-1]])

    def merged(words: Sequence[str]) -> str:
        if len(set(words)) == 1:
            return words[0]
        if not all(re.fullmatch("-?[0-9]{1,19}", word) for word in words):
            return _UNKNOWN
        shifts = {int(word) - number for number, word in zip(texts, words, strict=True)}
        return f"{_OFFENDER}{shifts.pop():+}" if len(shifts) == 1 else _UNKNOWN

    return "".join(map(merged, zip(*split, strict=True)))
