"""The routines of science written the plain way, and cases on which any back end must match them.

Each case is `(routine, definition, arguments)`.
"""

import functools

import numpy as np

import ferrule
from ferrule import numpy as xp
from ferrule.lax.linalg import tridiagonal_solve
from ferrule.science import lif, superbee_flux


def bell(v, threshold):
    return xp.exp(-((v - threshold) ** 2) / threshold)


def lif_by_steps(current, v0, decay, threshold, subtract=None, floor=None, max_spikes=1):
    @ferrule.custom_jvp
    def spike(v, threshold):
        return xp.clip(v // threshold, 0, max_spikes).astype(v.dtype)

    spike.defjvp(lambda x, dx: (spike(*x), bell(*x) * (dx[0] - dx[1])))
    v, s, steps = v0, 0, []
    for t in range(current.shape[-1]):
        v = decay * (v - (threshold if subtract is None else subtract) * s) + current[..., t]
        v = v if floor is None else xp.maximum(v, floor)
        s = spike(v, threshold)
        steps.append((s, v))
    return tuple(xp.stack(each, axis=-1) for each in zip(*steps, strict=True))


def superbee_by_ratio(q, velocity, dx, dt, axis=-1, mask=1):
    q, u, dx, mask = (xp.moveaxis(x, axis, 0) for x in xp.broadcast_arrays(q, velocity, dx, mask))
    jump = (q[1:] - q[:-1]) * mask[:-1].astype(q.dtype)
    u, dx, here = u[1:-2], dx[1:-2], jump[1:-1]
    r = xp.where(u > 0, jump[:-2], jump[2:]) / xp.where(here == 0, 1, here)
    limit = xp.maximum(0, xp.maximum(xp.minimum(1, 2 * r), xp.minimum(2, r)))
    spread = abs(u) * (1 - limit + abs(u) * dt / dx * limit)
    inner = (u * (q[1:-2] + q[2:-1]) - spread * here) / 2
    return xp.moveaxis(xp.zeros_like(q).at[1:-2].set(inner), 0, axis)


def dense(dl, d, du):
    eye = functools.partial(np.eye, d.shape[-1], dtype=d.dtype)
    return dl[..., None] * eye(k=-1) + d[..., None] * eye() + du[..., None] * eye(k=1)


def dense_solve(dl, d, du, b):
    if b.ndim > d.ndim:
        return xp.linalg.solve(dense(dl, d, du), b)
    return xp.linalg.solve(dense(dl, d, du), b[..., None])[..., 0]


def _cases():
    uniform = np.random.default_rng(0).uniform

    def both(routine, definition, **options):
        return functools.partial(routine, **options), functools.partial(definition, **options)

    ours = functools.partial(lif, surrogate=bell)
    current = uniform(-1.5, 3, (2, 3, 6))
    neurons = uniform(-1, 1, (2, 3)), uniform(0.5, 1, 3), uniform(0.5, 1, (2, 1))
    reset = uniform(0.3, 1, 3), uniform(-0.5, 0, (2, 3))
    # Zeros in the current leave a neuron exactly on its floor.
    resting = np.where(current > 0.5, 0, -1.0) * (np.arange(6) < 4), np.zeros(3), *neurons[1:]
    q, velocity = uniform(-1, 1, (2, 3, 7, 5))
    mask = uniform(size=q.shape) > 0.2
    diagonals = uniform(0.5, 1, (3, 2, 5)) * np.sign(uniform(-1, 1, (3, 2, 5)))
    diagonals[1, 0] *= 4  # one system needs no row exchanges, and the other does
    diagonals[1, 1, 0] = 0
    return {
        "lif": (ours, lif_by_steps, (current, *neurons)),
        "lif with everything": (
            *both(ours, lif_by_steps, max_spikes=np.array([3, 2, 5])),
            (current, *neurons, *reset),
        ),
        "lif on its floor": (*both(ours, lif_by_steps), (*resting, reset[0], np.zeros(3))),
        "superbee": (superbee_flux, superbee_by_ratio, (q, velocity, uniform(1, 2, 5), 0.4)),
        "superbee with a mask": (
            *both(superbee_flux, superbee_by_ratio, axis=1, mask=mask),
            (q, velocity, uniform(1, 2, (7, 1)), 0.4),
        ),
        "tridiagonal": (tridiagonal_solve, dense_solve, (*diagonals, uniform(size=(2, 5)))),
        "tridiagonal with columns": (
            tridiagonal_solve,
            dense_solve,
            (*diagonals, uniform(size=(2, 5, 3))),
        ),
    }


CASES = _cases()
FULLEST = ["lif with everything", "superbee with a mask", "tridiagonal with columns"]


def loss_of(f):
    def loss(*args):
        results = ferrule.tree.leaves(f(*args))
        return sum(xp.sin(x + i).sum() for i, x in enumerate(results))

    return loss


def direction(args):
    rng = np.random.default_rng(1)
    return tuple(rng.normal(size=x.shape).astype(x.dtype) for x in args)


def pushed(f):
    return lambda *args: ferrule.jvp(f, args, direction(args))


def pulled(f):
    return lambda *args: ferrule.grad(loss_of(f), range(len(args)))(*args)


def batched(f):
    """The first operand along its last axis, and the third along its first."""

    def run(*args):
        first, second, third, *rest = args
        pairs = xp.stack([first, first / 2], -1), xp.stack([third, third * 0.9])
        return ferrule.vmap(lambda a, c: f(a, second, c, *rest), (-1, 0))(*pairs)

    return run


TRANSFORMS = {
    "value": lambda f: f,
    "jvp": pushed,
    "grad": pulled,
    "vmap": batched,
    "vmap of grad": lambda f: batched(pulled(f)),
    "jvp of grad": lambda f: pushed(pulled(f)),
    "grad of grad": lambda f: pulled(pulled(f)),
}


def assert_alike(found, expected, tolerance=1e-9):
    for a, b in zip(*map(ferrule.tree.leaves, (found, expected)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, 0, tolerance * max(1, np.abs(b).max(initial=0)))


def check(case, transforms, wrap=lambda f: f, dtype="float64"):
    """The routine, under each transformation and then `wrap`, matches its eager definition."""
    routine, definition, args = CASES[case]
    args = [np.asarray(x, dtype) for x in args]

    def under_all(f):
        return lambda *args: [TRANSFORMS[name](f)(*args) for name in transforms]

    tolerance = 1e-9 if dtype == "float64" else 1e-3
    assert_alike(wrap(under_all(routine))(*args), under_all(definition)(*args), tolerance)


def hard_systems(dtype):
    """Tridiagonal systems that are not diagonally dominant, many with tiny or zero pivots."""
    rng = np.random.default_rng(2)
    dl, d, du, b = rng.normal(size=(4, 120, 16)) + 1j * rng.normal(size=(4, 120, 16))
    dl, du = (x + np.sign(x.real) for x in (dl, du))
    d[:20, 0] *= 10.0 ** -np.arange(20)
    d[20:40] *= 10.0 ** -np.arange(20)[:, None]
    d[40:50] = 0
    d[50:60, 1] = dl[50:60, 1].real * du[50:60, 0].real / d[50:60, 0].real  # the second one cancels
    return [(x if dtype == "complex128" else x.real).astype(dtype) for x in (dl, d, du, b)]


def singular_systems(dtype):
    """Diffusion with closed ends, where rounding hides the zero pivot, and some plainer ones."""
    rng = np.random.default_rng(3)
    faces = (10 ** rng.uniform(-1.5, 1.5, (40, 65))).astype(dtype)
    faces[:, [0, -1]] = 0
    faces[0, 1:-1], faces[1, 1:-1], faces[2, 30] = 1, 0.1, 0
    dl, du = -faces[:, :-1], -faces[:, 1:]
    d = -dl - du
    d[2:7, 30:] += 1
    dl[3, 9] = d[3, 9] = du[3, 9] = 0  # a row
    du[4, 8] = d[4, 9] = dl[4, 10] = 0  # a column
    dl[5] = d[5] = du[5] = 0
    d[6, 29], du[6, 29] = -dl[6, 29], 0  # a singular block that feeds the next
    # With a drift, or a null vector of mixed signs, the pivots are lost long before the last.
    dl[20:30, 1:] = -rng.uniform(1, 3, (10, 1)) - rng.uniform(size=(10, 63))
    du[20:30, :-1] = -rng.uniform(0.5, 1, (10, 63))
    dl[30:, 1:], du[30:, :-1] = rng.normal(size=(2, 10, 63))
    null = np.concatenate([np.ones((10, 64)), rng.normal(size=(10, 64))])
    d[20:] = -(dl[20:] * np.roll(null, 1, 1) + du[20:] * np.roll(null, -1, 1)) / null
    return dl, d, du, np.ones_like(d)
