"""Programs of the kind Ferrule's users run, written once for any JAX-compatible system.

Each takes the system's top-level module, its NumPy namespace and its lax namespace,
and returns a function to compile together with NumPy arguments for it.
"""

import numpy as np

WORKLOADS = {}


def workload(build):
    WORKLOADS[build.__name__] = build
    return build


def rng():
    return np.random.default_rng(0)


@workload
def spiking_gradient(ad, xp, lax):
    """Surrogate gradient through 500 steps of 32 x 128 leaky integrate-and-fire neurons."""

    @ad.custom_jvp
    def spike(v):
        return (v > 0).astype(v.dtype)

    @spike.defjvp
    def spike_jvp(primals, tangents):
        (v,), (dv,) = primals, tangents
        return spike(v), dv / (1 + 10 * xp.abs(v)) ** 2

    def loss(decay, current):
        def step(v, i):
            v = decay * v + i
            s = spike(v - 1)
            return v - s, s

        _, spikes = lax.scan(step, xp.zeros_like(current[0]), current)
        return xp.sum((spikes.mean(axis=0) - 0.1) ** 2)

    decay = rng().uniform(0.8, 0.95, 128).astype(np.float32)
    current = rng().uniform(0, 0.4, (500, 32, 128)).astype(np.float32)
    return ad.grad(loss, argnums=(0, 1)), (decay, current)


@workload
def ode_gradient(ad, xp, lax):
    """Gradient of a predator-prey fit through 10,000 Runge-Kutta steps."""

    def loss(p, observed):
        def rate(y):
            return xp.stack([y[0] * (p[0] - p[1] * y[1]), y[1] * (p[2] * y[0] - p[3])])

        def step(y, _, h=0.002):
            a = rate(y)
            b = rate(y + h / 2 * a)
            c = rate(y + h / 2 * b)
            d = rate(y + h * c)
            y = y + h / 6 * (a + 2 * b + 2 * c + d)
            return y, y

        _, path = lax.scan(step, xp.array([30.0, 4.0]), None, length=len(observed))
        return xp.mean((path - observed) ** 2)

    return ad.grad(loss), (np.array([0.55, 0.028, 0.024, 0.8]), rng().uniform(5, 60, (10_000, 2)))


@workload
def tridiagonal(ad, xp, lax):
    """The Thomas algorithm, written with scan, over 8,192 water columns of 64 levels."""

    def solve(a, b, c, d):
        def down(last, row):
            pivot = row[1] - row[0] * last[0]
            new = row[2] / pivot, (row[3] - row[0] * last[1]) / pivot
            return new, new

        def up(x, row):
            x = row[1] - row[0] * x
            return x, x

        zero = xp.zeros((), a.dtype)
        _, reduced = lax.scan(down, (zero, zero), (a, b, c, d))
        return lax.scan(up, zero, reduced, reverse=True)[1]

    a, b, c, d = rng().uniform(0, 1, (4, 8192, 64))
    return ad.vmap(solve), (a, b + 3, c, d)


@workload
def superbee_advection(ad, xp, lax):
    """20 flux-limited advection steps of a 512 x 512 tracer."""

    def flux(q, u):
        left, mid, right = q[1:-2] - q[:-3], q[2:-1] - q[1:-2], q[3:] - q[2:-1]
        u = u[1:-2]
        r = xp.where(u > 0, left, right) / xp.where(xp.abs(mid) < 1e-20, 1e-20, mid)
        limit = xp.maximum(0, xp.maximum(xp.minimum(1, 2 * r), xp.minimum(2, r)))
        spread = xp.abs(u) * (1 - limit + xp.abs(u) * limit)
        return 0.5 * (u * (q[2:-1] + q[1:-2]) - spread * mid)

    def run(q, u, v):
        def step(_, q):
            east, north = flux(q, u), flux(q.T, v.T).T
            change = east[1:, 2:-2] - east[:-1, 2:-2] + north[2:-2, 1:] - north[2:-2, :-1]
            return q.at[2:-2, 2:-2].add(-change)

        return lax.fori_loop(0, 20, step, q)

    q, u, v = rng().uniform(-0.2, 0.2, (3, 512, 512))
    return run, (q, u, v)


@workload
def wave_gradient(ad, xp, lax):
    """Gradient of a seismic misfit by the wave speeds: 200 steps on 128 x 128."""

    def loss(speed, start):
        def step(state, _):
            old, u = state
            curve = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
            new = (2 * u - old).at[1:-1, 1:-1].add(speed[1:-1, 1:-1] ** 2 * curve)
            return (u, new), new[1]

        return xp.sum(lax.scan(step, (start, start), None, length=200)[1] ** 2)

    return ad.grad(loss), (rng().uniform(0.3, 0.5, (128, 128)), rng().normal(size=(128, 128)))


@workload
def conjugate_gradient(ad, xp, lax):
    """A matrix-free Poisson solve on 128 x 128 with while_loop."""

    def apply(u):
        p = xp.pad(u, 1)
        return 4 * u - p[2:, 1:-1] - p[:-2, 1:-1] - p[1:-1, 2:] - p[1:-1, :-2]

    def solve(b):
        def step(state):
            x, r, p, size = state
            ap = apply(p)
            alpha = size / xp.sum(p * ap)
            x, r = x + alpha * p, r - alpha * ap
            new_size = xp.sum(r * r)
            return x, r, r + new_size / size * p, new_size

        start = xp.zeros_like(b), b, b, xp.sum(b * b)
        return lax.while_loop(lambda state: state[3] > 1e-16, step, start)[0]

    return solve, (rng().normal(size=(128, 128)),)


@workload
def pair_forces(ad, xp, lax):
    """Forces as the gradient of a softened pair potential over 1,000 bodies."""

    def energy(x):
        gap = x[:, None, :] - x[None, :, :]
        return xp.sum(1 / xp.sqrt(xp.sum(gap * gap, axis=-1) + 0.01))

    return ad.grad(energy), (rng().normal(size=(1000, 3)),)


@workload
def hamiltonian_steps(ad, xp, lax):
    """500 leapfrog steps on a logistic regression of 1,000 rows and 25 features."""

    def run(w, momentum, x, y):
        def potential(w):
            z = x @ w
            return xp.sum(xp.logaddexp(0, z) - y * z) + 0.5 * xp.sum(w * w)

        def step(_, state):
            w = state[0] + 0.005 * state[1]
            return w, state[1] - 0.005 * ad.grad(potential)(w)

        return lax.fori_loop(0, 500, step, (w, momentum))

    x = rng().normal(size=(1000, 25))
    return run, (np.zeros(25), np.ones(25), x, (x[:, 0] > 0.3 * x[:, 1]).astype(float))


@workload
def element_gradient(ad, xp, lax):
    """Gradient of a surface's area over 130,000 triangles: gather, then scatter-add."""
    node = np.arange(256 * 256).reshape(256, 256)
    corners = node[:-1, :-1], node[1:, :-1], node[:-1, 1:], node[1:, 1:]
    cells = np.concatenate([np.stack(corners[k : k + 3], -1).reshape(-1, 3) for k in (0, 1)])

    def area(points, cells):
        p = points[cells]
        normal = xp.cross(p[:, 1] - p[:, 0], p[:, 2] - p[:, 0])
        return 0.5 * xp.sum(xp.sqrt(xp.sum(normal**2, axis=-1)))

    return ad.grad(area), (rng().normal(size=(256 * 256, 3)), cells)


@workload
def mixture_gradient(ad, xp, lax):
    """Gradient of a Gaussian mixture's likelihood: 100,000 points, 16 components."""

    def loss(mean, log_scale, x):
        z = -0.5 * ((x[:, None] - mean) * xp.exp(-log_scale)) ** 2 - log_scale
        top = lax.stop_gradient(z.max(axis=1, keepdims=True))
        return -xp.mean(top[:, 0] + xp.log(xp.exp(z - top).sum(axis=1)))

    arguments = np.linspace(-2, 2, 16), np.zeros(16), rng().normal(size=100_000)
    return ad.grad(loss, argnums=(0, 1)), arguments


@workload
def network_gradient(ad, xp, lax):
    """Gradient of a 784-512-512-10 network on 256 rows: bound by matrix products."""

    def loss(weights, x, y):
        for w in weights[:-1]:
            x = xp.tanh(x @ w)
        return xp.mean((x @ weights[-1] - y) ** 2)

    def normal(*shape):
        return (rng().normal(size=shape) / 20).astype(np.float32)

    weights = [normal(784, 512), normal(512, 512), normal(512, 10)]
    return ad.grad(loss), (weights, normal(256, 784), normal(256, 10))
