"""Random imperative programs, with views, aliases, nested loops and exceptions, against Python.

    python tests/frontends/fuzz_python.py FIRST_SEED COUNT [--compile]

All numbers are small integers, mostly held as floats, so results must be equal exactly. A program
may be refused, but must never give another result.
"""

import collections
import gc
import linecache
import random
import sys

import numpy as np

import ferrule
from ferrule.errors import ConcretizationError

PRELUDE = """
import numpy as np

class Box:
    def __init__(self, v):
        self.v, self.s = v, 0

    def push(self, amount):
        self.s = (self.s + amount) % 7
        if amount > 3:
            self.v = self.v + 1
        else:
            self.v[int(amount) % 6] = self.s

def bump(v, i, amount):
    v[i] = (v[i] + amount) % 9
    return v

def first_above(v, limit):
    for i, value in enumerate(v):
        if value > limit:
            return i
    return 0

def checked(v, limit):
    for i in range(6):
        if v[i] > limit + 2:
            raise KeyError(i)
        v[i] = (v[i] + 1) % 6
    return v[0]
"""
START = """
def f(x, y, n):
    a, b, c = x.copy(), np.arange(6.0), y * 1
    m = np.outer(x[:4], y) % 5
    s, t, k = 0, x[0], 1
    box, table, log, cells = Box(np.ones(6)), {"v": x + y, "s": 2.0}, [1.0], [0.0, 1, x[1]]
"""
MOST_SIZE = 12  # past which a program gets no further loops or branches
VECTORS = ("a", "b", "c", "box.v", 'table["v"]')
SCALARS = ("s", "t", "box.s", 'table["s"]')


class Writer:
    """`indices` are the names of integers from 0 to 5. `{x}` in a pattern calls the method x."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.indices, self.loops, self.depth, self.names, self.size = [], 0, 0, 0, 0
        # Programs that alias at every turn are mostly refused, so each has a rate of its own.
        self.aliasing = self.random.choice([0, 0.05, 0.1, 0.3])
        shown = [*VECTORS, *SCALARS, "m", "k", "np.array(log)", "np.array(cells)"]
        self.results = ", ".join(self.random.sample(shown, self.random.randint(3, len(shown))))

    def __getitem__(self, part):
        return getattr(self, part)()

    def pick(self, *patterns, simple=None):
        """One of the patterns, filled in; deep inside an expression, one of the first `simple`."""
        self.depth += 1
        text = self.random.choice(patterns[:simple] if self.depth > 3 else patterns).format_map(
            self
        )
        self.depth -= 1
        return text

    def digit(self):
        return str(self.random.randrange(6))

    def index(self):
        return self.pick(
            *("{digit}", "k", "n", *self.indices * 3),
            *("(5 - {index})", "({index} + {index}) % 6", "first_above({vector}, {scalar})"),
            *("int({scalar}) % 6", "np.argmax({vector})"),
            simple=3 + 3 * len(self.indices),
        )

    def place(self):
        return self.pick("{index}", "{index}", "{index} - 6", "-1")

    def scalar(self):
        return self.pick(
            *(*SCALARS, "{digit}", "{index}", "{name}[{place}]", "m[({index}) % 4, {place}]"),
            *("({scalar} + {scalar})", "({scalar} * {scalar} % 7)", "max({scalar}, {scalar})"),
            *("({scalar} if {test} else {scalar})", "{vector}[{span}].sum()", "log[-1]"),
            *(
                "{view}[{place}]",
                "sum({name}[{name} > {digit}])",
                "len(log)",
                "cells[({index}) % 3]",
            ),
            simple=5,
        )

    def name(self):
        return self.random.choice(VECTORS)

    def view(self):
        return self.pick(
            *("{name}", "{name}", "{name}[::-1]", "m[({index}) % 4]", "m.T[:, 2]", "{name}[...]"),
            *(
                "m.reshape(-1)[3:15:2]",
                "m[1:3, :3].ravel()",
                "m[2:].reshape(3, 4)[:, :2].reshape(6)",
            ),
            *("np.flip(m, 1)[1:][({index}) % 3]", "np.asarray({name})", "m.T.reshape(4, 6)[1]"),
            simple=3,
        )

    def vector(self):
        return self.pick("{name}", "{view}", "{new}", simple=1)

    def new(self):
        return self.pick(
            *("{name}.copy()", "np.full(6, 2.0)", "(({vector} + {vector}) % 8)"),
            *("({vector} * {scalar} % 5)", "np.roll({vector}, 1)", "{vector}[[5, 0, 0, 2, 1, 3]]"),
            "np.where({vector} > {scalar}, {vector}, 1.0)",
            simple=2,
        )

    def span(self):
        return self.pick("1:4", "::2", "-2:", ":{index}", "{index}:", "{index}:{index}", "4:0:-2")

    def test(self):
        return self.pick(
            *("{scalar} > {scalar}", "{index} == {index}", "({index}) % 2", "{scalar} < 3"),
            *("({test} and {test})", "({test} or {test})", "(not {test})", "1 < {scalar} <= 4"),
            simple=4,
        )

    def simple(self):
        name, span, scalar = self.name(), self.span(), self.random.choice(SCALARS)
        if self.random.random() < self.aliasing:
            other = self.name()
            return self.pick(
                *(f"{name} = {{view}}", f"{name}, {other} = {other}, {name}"),
                *(f"{name} = {{view}} if {{test}} else {{new}}", "box = Box({vector})"),
                *(f"{name} = bump({{view}}, {{place}}, {{scalar}})", "m = m[::-1]"),
            )
        return self.pick(
            *("{view}[{place}] = {scalar} % 9", "{view}[{place}] += {digit}", "m %= 4"),
            *("{view}[::2] = {view}[1:4]", "m[({index}) % 4, 1:5] = m[:, {place}]"),
            *(
                f"{name}[{span}] = {{vector}}[{span}]",
                "{view}[{span}] -= 1",
                f"{name} = {{new}}",
            ),
            *(f"{name}[{name} > {{scalar}}] = {{digit}}", f"{name} += {{vector}} % 2"),
            *(f"{scalar} = {{scalar}} % 11", f"{scalar} += {{digit}}", "k = int({index})"),
            *("m[({index}) % 4, {place}] = {scalar} % 6", "m[:, {place}] = {vector}[1:5]"),
            *(
                "bump({view}, {place}, {scalar})",
                "box.push({scalar} % 6)",
                "log.append({scalar} % 9)",
            ),
            *("np.minimum({vector}, 4, out={view})", "np.add.at({view}, [1, 1, {index}], 1)"),
            *("cells[({index}) % 3] = {scalar} % 5", "{view}.fill({digit})", "box = Box({new})"),
        )

    def block(self, level, most=3):
        lines = [
            line for _ in range(self.random.randint(1, most)) for line in self.statement(level)
        ]
        return ["    " + line for line in lines]

    def statement(self, level):
        # A loop's body is traced about twice, so nested statements cost the most to check.
        self.size += 2**self.loops
        chance = self.random.random() if level < 3 and self.size < MOST_SIZE else 1
        if chance < 0.2:
            lines = [self.pick("if {test}:"), *self.block(level + 1, 2)]
            for header in ("elif {test}:", "else:"):
                if self.random.random() < 0.3:
                    lines += [self.pick(header), *self.block(level + 1, 2)]
            return lines
        if chance < 0.42:
            return self.loop(level)
        if chance < 0.46:
            return self.attempt(level)
        if level and self.random.random() < 0.2:
            jumps = ["break", "continue"] * 4 * bool(self.loops) + [f"return {self.results}"] * 2
            return [self.pick("if {test}:"), "    " + self.pick(*jumps, "raise KeyError(1)")]
        return [self.simple()]

    def attempt(self, level):
        """A `try` with something in it that may raise."""
        raising = self.pick(
            *("s = {name}[{index} + {index}]", "t = 12 // int({scalar} % 3)"),
            *("k = int(checked({view}, {scalar}))", "if {test}:\n        raise KeyError(1)"),
        )
        body = self.block(level + 1, 2)
        body.insert(self.random.choice([0, len(body)]), "    " + raising)
        caught = self.pick("LookupError", "Exception", "(KeyError, ZeroDivisionError)")
        lines = ["try:", *"\n".join(body).split("\n"), f"except {caught}:", *self.block(3, 1)]
        last = self.random.choice(["else:", "finally:", *[None] * 4])
        return [*lines, last, "    " + self.simple()] if last else lines

    def loop(self, level):
        self.names += 1
        i = f"i{self.names}"
        lines = self.pick(
            *(
                f"for {i} in range({ends}):"
                for ends in ("6", "5, 0, -1", "{index}", "{index}, 6, 2", "2")
            ),
            f"for {i}, t in enumerate({{view}}):",
            f"{i} = -1\nwhile {i} < 4 and {{test}}:\n    {i} += 1",
            f"{i} = 0\nwhile True:\n    {i} += 1\n    if {i} > {{index}}:\n        break",
        ).split("\n")
        self.indices.append(i)
        self.loops += 1
        lines += self.block(level + 1)
        self.indices.pop()
        self.loops -= 1
        return [*lines, "else:", *self.block(level + 1, 1)] if self.random.random() < 0.1 else lines

    def source(self):
        body = [*self.block(0), *self.block(0), f"    return {self.results}"]
        return START + "\n".join(body) + "\n"


def outcome(function, *arguments):
    try:
        return [np.asarray(x) for x in function(*arguments)]
    except (LookupError, ZeroDivisionError):
        return "raises"


def executed(text, file, namespace):
    linecache.cache[file] = len(text), None, text.splitlines(True), file
    exec(compile(text, file, "exec"), namespace)
    return namespace


HELPERS = executed(PRELUDE, "<helpers>", {"__name__": "program"})


def check(seed, compiled):
    """Whether the program was refused, and why. It raises for a mismatch."""
    text, file = Writer(seed).source(), f"<program{seed}>"
    namespace = executed(text, file, dict(HELPERS))
    rng, function = np.random.default_rng(seed), namespace["f"]
    points = [(*rng.integers(0, 7, (2, 6)).astype(float), int(rng.integers(6))) for _ in range(3)]
    try:
        ours = (ferrule.jit if compiled else _replaying)(ferrule.imperative(function))
        for point in points:
            found, expected = outcome(ours, *point), outcome(function, *point)
            assert len(found) == len(expected), f"{found} is not {expected}"
            assert all(map(np.array_equal, found, expected)), f"{found} is not {expected}"
    except ConcretizationError as error:
        return "refused: " + " ".join(str(error).split()[1:5])
    except Exception as error:
        error.add_note(f"Seed {seed}:\n{text}")
        raise
    finally:
        del linecache.cache[file]
    return "same"


def _replaying(function):
    """As `jit`, but NumPy runs the traced program."""
    programs = []

    def padded(*arguments):
        """Only `jit` can return the list as it is."""
        results = function(*arguments)
        sizes = [getattr(x, "size", 1) for x in results]
        rooms = [ferrule.numpy.full(400, -99.0) for _ in results]
        return [
            x if isinstance(size, int) else room.at[:size].set(x)
            for x, size, room in zip(results, sizes, rooms, strict=True)
        ]

    def run(*arguments):
        programs[:] = programs or [ferrule.make_program(padded)(*arguments)]
        with ferrule.disable_jit():
            results = map(np.asarray, ferrule.eval_program(programs[0], *arguments))
        return [x[x != -99] if x.shape == (400,) else x for x in results]

    return run


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    tally = collections.Counter()
    gc.freeze()
    gc.set_threshold(100_000)
    for seed in range(first, first + count):
        try:
            tally[check(seed, "--compile" in sys.argv)] += 1
        except Exception as error:
            tally["FAILED"] += 1
            print(f"{type(error).__name__}: {error}"[:600], *error.__notes__, sep="\n", flush=True)
            if tally["FAILED"] == 3:
                break
        if (seed - first) % 100 == 99:
            print(tally, flush=True)
    print(tally)
    sys.exit("FAILED" in tally)
