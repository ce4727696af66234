"""Random C routines, read by `derivatives="source"`, against the same routines as compiled.

    python -m fuzz.c_routines 0 2000

A routine has no undefined behaviour. The derivative of every fourth is checked too: the source is
compiled again as C++, on dual numbers, which gives an exact answer by other means.
"""

import functools
import random
import sys

import numpy as np

import ferrule
from ferrule import foreign

_PARAMETERS = "const real *x, const int *m, real *y, int *z, int n"
_PRELUDE = """
#include <math.h>
#include <stdlib.h>
#include <string.h>
#ifdef __cplusplus
struct real {
    double v, d;
    real() = default;
    real(double v, double d = 0) : v(v), d(d) {}
    explicit operator int() const { return (int)v; }
    void operator+=(real b) { v += b.v, d += b.d; }
};
static real operator+(real a, real b) { return {a.v + b.v, a.d + b.d}; }
static real operator-(real a, real b) { return {a.v - b.v, a.d - b.d}; }
static real operator*(real a, real b) { return {a.v * b.v, a.d * b.v + a.v * b.d}; }
static real operator/(real a, real b) { return {a.v / b.v, (a.d - a.v / b.v * b.d) / b.v}; }
static bool operator<(real a, real b) { return a.v < b.v; }
static bool operator>=(real a, real b) { return a.v >= b.v; }
static real sin(real a) { return {sin(a.v), cos(a.v) * a.d}; }
static real sqrt(real a) { return {sqrt(a.v), a.d / (2 * sqrt(a.v))}; }
#define EXPORT extern "C"
#else
typedef double real;
#define EXPORT
#endif
typedef struct { int k; real u; real w[2]; } Item;
static const double table[5] = {0.5, -1.25, 2, 0.75, -0.3};
static real soft(real a) { return a / (1 + a * a); }
static real root(real a, real b) { if (a < 0.01) return b; return sqrt(a); }
static void rotate(real *a, real *b) { real t = *a; *a = soft(*b); *b = t; }
static Item mixed(Item a, int k) { a.k ^= k; a.u += a.w[k & 1]; return a; }
static int find(const real *v, int n, real level) {
    for (const real *p = v; p != v + n; p++) if (*p >= level) return p - v;
    return n - 1;
}
"""
_START = """
    real a = x[0], b = x[n - 1], c = 0.25, w[4] = {0}, *h = (real *)calloc(n, sizeof(real)), *p = h;
    int i = m[0], j = 1;
    unsigned u = m[1];
    signed char s = m[2];
    Item t = {2, b, {a, 1}}, items[3] = {t, t, t};
"""
_END = """
done:
    y[0] += a + b * c + w[0] + w[3] + h[n / 2] + p[0] + t.u + t.w[1] + items[1].u + items[2].w[0];
    z[0] = i + j + s + t.k + items[0].k, z[1] = u >> 1;
    free(h);
"""


class Writer:
    """`counters` are the variables of the loops around, which lie from 0 up to below `n`."""

    def __init__(self, seed):
        self.random, self.counters, self.loops, self.names = random.Random(seed), [], 0, 0

    def pick(self, *choices):
        chosen = self.random.choice(choices)
        return chosen() if callable(chosen) else chosen

    def integer(self, depth=2):
        """Its size is below 2**20."""
        if depth == 0 or self.random.random() < 0.3:
            small = str(self.random.randint(0, 7))
            return self.pick("i", "j", "s", "n", "t.k", small, small, *self.counters * 2)
        x, y = self.integer(depth - 1), self.integer(depth - 1)
        return self.pick(
            f"({x} + {y})",
            f"({x} - {y})",
            f"({x} % 31 * ({y} % 29))",
            f"({x} / ({y} | 1))",
            f"({x} % ({y} * 2 + 1))",
            f"({x} {self.pick('&', '|', '^')} {y})",
            f"({x} >> ({y} & 3))",
            f"abs({x})",
            f"(int)(u {self.pick('>> 20', '% 1000', '/ 99991')})",
            f"(unsigned char){x}",
            f"(int)((unsigned long){x} % 11)",
            lambda: f"({self.test(depth - 1)})",
            lambda: f"({self.test(depth - 1)} ? {x} : {y})",
            lambda: f"(int)(7.3 * soft({self.real(depth - 1)}))",
        )

    def index(self):
        counters = [
            form.replace("#", k) for k in self.counters for form in ("#", "#", "n - 1 - #", "# / 2")
        ]
        return self.pick(
            "0",
            "n - 1",
            "1",
            lambda: f"(unsigned){self.integer(1)} % n",
            lambda: f"find(x, n, {self.real(0)})",
            *counters * 2,
        )

    def place(self):
        return self.pick(
            *"abcab",
            lambda: f"{self.pick('y', 'y', 'h', 'p')}[{self.index()}]",
            lambda: f"{self.pick('y', 'h')}[{self.index()}]",
            lambda: f"w[{self.pick('0', '3', lambda: self.integer(1) + ' & 3')}]",
            lambda: self.pick("t.u", "t.w[1]", f"t.w[{self.integer(0)} & 1]"),
            lambda: f"items[(unsigned){self.integer(0)} % 3].{self.pick('u', 'w[0]')}",
        )

    def real(self, depth=2):
        if depth == 0 or self.random.random() < 0.25:
            return self.pick(self.place, self.place, lambda: f"x[{self.index()}]", "(real)0.7")
        x, y = self.real(depth - 1), self.real(depth - 1)
        return self.pick(
            f"({x} + {y})",
            f"({x} - 0.9 * {y})",
            f"({x} * {y})",
            f"({x} / (2 + sin({y})))",
            f"root({x}, {y})",
            lambda: f"({x} * table[(unsigned){self.integer(1)} % 5])",
            lambda: f"({x} + 0.01 * ({self.integer(1)} % 50))",
            lambda: f"({self.test(depth - 1)} ? {x} : {y})",
        )

    def test(self, depth=2):
        level = self.random.uniform(-0.6, 0.6)
        relation = self.pick("<", "<=", ">", ">=", "==", "!=")
        simple = [
            lambda: f"{self.real(min(depth, 1))} {self.pick('<', '>=')} {level:.4f}",
            lambda: f"{self.integer(min(depth, 1))} {relation} {self.integer(0)}",
            lambda: f"u {relation} (unsigned){self.integer(0)}",
        ]
        if depth == 0:
            return self.pick(*simple)
        return self.pick(
            *simple[:2] * 2,
            lambda: f"({self.test(depth - 1)} {self.pick('&&', '||')} {self.test(depth - 1)})",
            lambda: f"!({self.test(depth - 1)})",
        )

    def block(self, depth, most=3):
        return (
            "{\n"
            + "\n".join(self.statement(depth) for _ in range(self.random.randint(1, most)))
            + "\n}"
        )

    def statement(self, depth):
        jumps = ["goto done;", *["break;", "continue;"] * 2 * bool(self.loops)]
        assign = [lambda: f"{self.place()} {self.pick('=', '=', '+=')} soft({self.real()});"] * 6
        simple = [
            lambda: f"{self.pick('i', 'j', 't.k', 's')} = {self.integer()} % 1000;",
            lambda: f"u = u * {self.pick(1664525, 3, 2654435761)}u + {self.integer(1)};",
            lambda: f"rotate(&{self.place()}, &{self.place()});",
            lambda: f"if ({self.test(1)}) {self.pick(*jumps)}",
            lambda: self.pick(
                f"p = {self.test(1)} ? y : h;",
                "p = p == h ? y : h;",
                "j++;",
                f"t = mixed(items[(unsigned){self.integer(0)} % 3], {self.integer(1)} % 9);",
                f"items[(unsigned){self.integer(0)} % 3] = t;",
                f"memset({self.pick('h', 'y', 'p')}, 0, ({self.index()}) * sizeof(real));",
                f"memmove({self.pick('h', 'y + 1')}, {self.pick('x', 'y', 'p')}, "
                f"({self.index()}) * sizeof(real));",
            ),
        ]
        nested = [self.loop] * 3 + [self.branch] * 2 + [self.switch]
        if depth and self.random.random() < 0.5:
            return self.random.choice(nested)(depth - 1)
        return self.pick(*assign, *simple, *simple[-2:])

    def branch(self, depth):
        return f"if ({self.test()}) {self.block(depth, 2)}" + self.pick(
            "", lambda: f" else {self.block(depth, 2)}"
        )

    def switch(self, depth):
        labels = [f"case {k}:" for k in self.random.sample(range(-1, 4), 2)] + ["default:"]
        self.random.shuffle(labels)
        cases = (f"{label} {self.block(depth, 1)} {self.pick('break;', '')}" for label in labels)
        return f"switch ({self.integer(1)} % 4) {{\n" + "\n".join(cases) + "\n}"

    def loop(self, depth):
        self.names += 1
        k, type = f"k{self.names}", self.pick("int", "int", "long", "unsigned", "size_t", "short")
        end = self.pick("n", "n", "3", "n - 1", lambda: f"(int)({self.index()})")
        form = self.pick(
            f"for ({type} {k} = 0; {k} < {end}; {k}++) #",
            f"for ({type} {k} = 1; {k} < {end}; {k} += {self.pick(1, 2, 3)}) #",
            f"for (int {k} = {end} - 1; {k} >= 0; {k} -= {self.pick(1, 2)}) #",
            f"for ({type} {k} = {end}; {k}-- > 0;) #",
            f"for ({type} {k} = 0; {k} != 3; ++{k}) #",
            f"for ({type} {k} = 0; {k} <= n - 1 && ({self.test(0)}); {k}++) #",
            f"{{ {type} {k} = 0; do # while (++{k} < {end} && {k} < n); j += {k}; }}",
            f"{{ int {k} = n - 1; while ({k} > 0) {{ {k} = {k} * 2 / 3; # }} }}",
        )
        self.counters.append(f"(int){k}")
        self.loops += 1
        body = self.block(depth)
        self.loops -= 1
        self.counters.pop()
        return form.replace("#", body)


def routine(seed):
    return f"static void f{seed}({_PARAMETERS}) {{{_START}{Writer(seed).block(3, 4)}{_END}}}\n"


def mismatches(seeds):
    """What is wrong with each of these routines. They share one source, which compiles once."""
    cases = "".join(f"case {seed}: return f{seed}(x, m, y, z, n);" for seed in seeds)
    source = _PRELUDE + "".join(map(routine, seeds))
    source += f"EXPORT void f({_PARAMETERS}, int seed) {{ switch (seed) {{ {cases} }} }}"
    options = {"dtype": "f8,i4->f8,i4", "params": {"seed": "i4"}, "flags": ["-O0", "-w"]}
    kernel = foreign.c(source, "f", "(n),(3)->(n),(2)", derivatives="source", **options)
    compiled = foreign.c(source, "f", "(n),(3)->(n),(2)", **options)
    dual = foreign.cpp(source, "f", "(n,2),(3)->(n,2),(2)", **options)
    for seed in seeds:
        draw = np.random.default_rng(seed)
        x, t, g = draw.normal(size=(3, draw.choice([3, 5, 30])))
        m = draw.integers(-100, 100, 3, dtype=np.int32)
        f, expected = functools.partial(kernel, seed=seed), compiled(x, m, seed=seed)
        try:
            if seed % 4:
                found = ferrule.jit(f)(x, m)
            else:
                found = ferrule.jit(functools.partial(_with_derivative, f))(x, m, t, g)
                expected.append(dual(np.stack([x, t], axis=-1), m, seed=seed)[0][:, 1] @ g)
            for a, b in zip(found, expected, strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-9)
        except Exception as error:
            yield seed, error


def _with_derivative(f, x, m, t, g):
    y, pull_back, z = ferrule.vjp(lambda x: tuple(f(x, m)), x, has_aux=True)
    return y, z, pull_back(g)[0] @ t


if __name__ == "__main__":
    first, last, failures = int(sys.argv[1]), int(sys.argv[2]), 0
    for start in range(first, last, 50):
        for seed, error in mismatches(range(start, min(start + 50, last))):
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:600]}", flush=True)
            failures += 1
        print(f"{min(start + 50, last) - first} routines, {failures} mismatches", flush=True)
    sys.exit(failures > 0)
