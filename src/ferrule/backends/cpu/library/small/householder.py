"""QR factorisation by Householder reflections, with LAPACK's signs."""

from __future__ import annotations

from ferrule.backends.cpu.library.small.elimination import plus_products
from ferrule.backends.cpu.library.small.numbers import (
    Number,
    choose,
    larger,
    normaliser,
    one_or_nan,
)
from ferrule.backends.cpu.library.small.writing import Line, Matrix, Routine, Variable
from ferrule.backends.cpu.math.lanes import Lanes


def qr(r: Routine) -> None:
    """`q` has `inner` columns."""
    (source, q_result, r_result), (m, n, inner) = r.stacks, r.sizes
    a, steps = r.read(source, m, n), m.intrinsic("smin", n)
    verdict, taus = one_or_nan(r.largest(a.top, 0, m * n)), r.matrix(1, steps).top
    for k in r.range(0, steps):
        v = a.column(k)
        tau = _make_reflector(r, v, k, m)
        taus.set(k, tau)
        _reflect(r, a, k + 1, v, k, tau.conj())
    q = r.identity(m, inner)
    for k in r.range(steps - 1, -1, -1):
        _reflect(r, q, k, a.column(k), k, taus.get(k))
    r.write(q_result, q, verdict)
    triangle = a._replace(height=inner)
    r.keep_triangle(triangle, False, verdict)
    r.write(r_result, triangle)


def _make_reflector(r: Routine, x: Line, k: Lanes, m: Lanes) -> Number:
    """Gives `tau` such that `(I - tau v v^H)^H` clears `x` below entry `k`.

    That entry becomes what is left of `x`. The rest become those of `v`, whose own entry `k` is 1.
    """
    head, tail = x.get(k), r.largest(x, k + 1, m)
    needed = tail.differs(0) | head.im.differs(0) if head.im else tail.differs(0)
    scale, square = normaliser(larger(tail, head.size())), Variable(r.real(0))
    for i in r.range(k, m):
        square.value += (x.get(i) * scale).square()
    length = Number(-square.value.sqrt().with_sign_of(head.re))
    gap = head * scale - length
    reciprocal = choose(needed, gap.conj() / gap.square(), 0)
    for i in r.range(k + 1, m):
        x.set(i, x.get(i) * scale * reciprocal)
    x.set(k, choose(needed, length / scale, head))
    return choose(needed, -gap / length, 0)


def _reflect(r: Routine, a: Matrix, first: Lanes, v: Line, k: Lanes, tau: Number) -> None:
    """Multiplies the columns from `first` on by `I - tau v v^H`."""
    for j in r.range(first, a.width):
        x = a.column(j)
        head = x.get(k)
        along = plus_products(r, head, x, v, k + 1, a.height, conjugate=True) * tau
        x.set(k, head - along)
        for i in r.range(k + 1, a.height):
            x.set(i, x.get(i).plus(-along, v.get(i)))
