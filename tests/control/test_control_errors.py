"""Bad input to loops and branches gets an error with the user's line, the cause and the fix."""

import numpy as np
import pytest

import ferrule.numpy as fnp
from ferrule.lax import cond, fori_loop, map, scan, switch, while_loop

X = np.ones(3)


def keep(carry, x):
    return carry, x


def leaked():
    kept = []
    map(kept.append, X)
    return kept[0]


# fmt: off
CASES = [
    (lambda: scan(None, 0, X), TypeError, "scan takes a function"),
    (lambda: scan(keep, 0), ValueError, "Pass xs or length"),
    (lambda: scan(keep, 0, length=-1), ValueError, "must not be negative"),
    (lambda: scan(keep, 0, X, length=2), ValueError, "length is 2 and xs has 3"),
    (lambda: scan(keep, 0, (X, X[1:])), ValueError, r"\[0\] of xs has 3 and .*\[1\] of xs has 2"),
    (lambda: scan(keep, 0, [1.0, 2.0]), ValueError, "that is a scalar"),
    (lambda: scan(keep, 0, X, unroll="all"), ValueError, "unroll"),
    (lambda: scan(keep, "a", X), TypeError, "the carry of scan is 'a'"),
    (lambda: scan(lambda c, x: c, 0, X), TypeError, "must return a pair"),
    (lambda: scan(lambda c, x: ([c], x), 0, X), TypeError, r"structure \*, but .* \[\*\]"),
    (lambda: scan(lambda c, x: ({"v": c["v"] + X}, x), {"v": 0.0}, X), TypeError,
     r"leaf \['v'\] of the carry of scan starts as float64\[\], but the body returns float64\[3\]"),
    (lambda: scan(lambda c, x: (c + x, x), np.float32(0), X), TypeError, "32.*64.*astype"),
    (lambda: scan(lambda c, x: (c, x if x > 0 else c), 0.0, X), TypeError, "a row of the xs"),
    (lambda: scan(lambda c, x: (c + leaked(), x), 0.0, X), RuntimeError, "the body of scan"),
    (lambda: while_loop(lambda c: c, abs, 1.0), TypeError, r"boolean scalar, not float64\[\]"),
    (lambda: while_loop(lambda c: c > 0, abs, X), TypeError, r"not bool\[3\].*any\(\)"),
    (lambda: while_loop(lambda c: c > 0, lambda c: c / 2, np.int64(4)), TypeError, "starts as int"),
    (lambda: fori_loop(0, 2.5, keep, 0), TypeError, "must be integer scalars"),
    (lambda: fori_loop(0, 2, lambda i, c: c[1:], X), TypeError, "the carry of fori_loop starts"),
    (lambda: fori_loop(0, 2, lambda i, c: [1, 2][i], 0), TypeError, "the index of fori_loop"),
    (lambda: fori_loop(0, 4, lambda i, c: fnp.asarray(X)[i], 0.0), IndexError, "index 3"),
    (lambda: map(abs, ()), ValueError, "no array to run over"),
    (lambda: map(abs, X, batch_size=-1), ValueError, "batch_size"),
    (lambda: cond(X > 0, abs, abs, X), TypeError, r"must be a scalar.*where\(\)"),
    (lambda: cond(None, abs, abs, X), TypeError, "the predicate of cond is None"),
    (lambda: cond(True, X, X), TypeError, "cond takes a function"),
    (lambda: cond(True, abs, abs, "a"), TypeError, "Close over it"),
    (lambda: cond(True, abs, abs, X, operand=X), TypeError, "Use one"),
    (lambda: cond(True, lambda: (1, 2), lambda: 1), TypeError, r"true_fun gives \(\*, \*\)"),
    (lambda: cond(True, fnp.sum, abs, X), TypeError, r"\[3\] from false_fun and .*\[\] from true"),
    (lambda: cond(True, lambda: 0.5, lambda: np.int32(1)), TypeError, "int32.*float64.*astype"),
    (lambda: switch(0.0, [abs], X), TypeError, "must be an integer"),
    (lambda: scan(keep, 0, length=2.5), TypeError, "length must be an integer"),
    (lambda: switch(0, abs, X), TypeError, "in a list"),
    (lambda: switch(0, [], X), ValueError, "at least one"),
]
# fmt: on


@pytest.mark.parametrize(("mistake", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_input(mistake, error, message):
    with pytest.raises(error, match=rf"^test_control_errors.py:\d+: .*{message}"):
        mistake()
