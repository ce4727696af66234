"""Special functions that compiled code leaves to SciPy, where there is no host to call.

Their formulas are the ones that fill in for SciPy at extreme arguments.
"""

from __future__ import annotations

from ferrule.backends.xla.lowerings.arithmetic import Rule
from ferrule.primitives.special.bessel import exp1, expi
from ferrule.primitives.special.error_function import dawsn
from ferrule.primitives.special.gamma_function import gamma, polygamma, riemann_zeta
from ferrule.primitives.special.incomplete import beta_tails, gamma_tails
from ferrule.primitives.special.zeta import hurwitz_zeta

_TAILS = [
    primitive
    for tails in (gamma_tails, beta_tails)
    for primitive in (tails.value, tails.log, tails.hazard)
]
LOWERINGS: dict[str, Rule] = {
    primitive.name: primitive.by_formula
    for primitive in (gamma, polygamma, hurwitz_zeta, riemann_zeta, dawsn, exp1, expi, *_TAILS)
}
