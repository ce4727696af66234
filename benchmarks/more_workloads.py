"""Programs from other fields, written as their users would write them, in `workloads.py`'s form."""

import numpy as np

WORKLOADS = {}


def workload(build):
    WORKLOADS[build.__name__] = build
    return build


def rng():
    return np.random.default_rng(1)


@workload
def ocean_mixing(ad, xp, lax):
    """Masked diffusion and vertical mixing on 120 x 100 x 15 cells, with many window updates."""

    def step(tracer, kappa, mask, dx, dz):
        east = xp.zeros_like(tracer)
        north = xp.zeros_like(tracer)
        top = xp.zeros_like(tracer)
        east = east.at[:-1].set(
            0.5 * (kappa[1:] + kappa[:-1]) * (tracer[1:] - tracer[:-1]) / dx[:-1, None, None]
        )
        east = east.at[:-1].multiply(mask[1:] * mask[:-1]).at[-1].set(0.0)
        north = north.at[:, :-1].set(
            kappa[:, :-1] * (tracer[:, 1:] - tracer[:, :-1]) * mask[:, 1:] * mask[:, :-1]
        )
        shear = (tracer[:, :, 1:] - tracer[:, :, :-1]) / dz[:-1]
        top = top.at[:, :, :-1].set(xp.where(shear < 0, 1.0, 0.1) * shear * mask[:, :, 1:])
        change = xp.zeros_like(tracer)
        change = change.at[2:-2, 2:-2].set(
            (east[2:-2, 2:-2] - east[1:-3, 2:-2]) / dx[2:-2, None, None]
            + (north[2:-2, 2:-2] - north[2:-2, 1:-3])
        )
        change = change.at[:, :, 0].add(top[:, :, 0] / dz[0])
        change = change.at[:, :, 1:].add((top[:, :, 1:] - top[:, :, :-1]) / dz[1:])
        tracer = tracer + 0.05 * change * mask
        return tracer.at[:2].set(tracer[-4:-2]).at[-2:].set(tracer[2:4])

    def run(tracer, *fields):
        return lax.fori_loop(0, 10, lambda _, t: step(t, *fields), tracer)

    tracer, kappa, depth = rng().uniform(0.1, 1, (3, 120, 100, 15))
    return run, (tracer, kappa, depth > 0.2, rng().uniform(1, 2, 120), np.linspace(1, 3, 15))


@workload
def equation_of_state(ad, xp, lax):
    """A long elementwise formula and two of its derivatives, at 500,000 points."""
    table = rng().normal(size=(4, 4, 3)) / 10

    def density(salt, heat, pressure):
        x, y, z = xp.sqrt(salt / 40 + 0.6), heat / 40, pressure * 1e-4
        total = 0.0
        for (i, j, k), coefficient in np.ndenumerate(table):
            total = total + float(coefficient) * x**i * y**j * z**k
        return 1 / (2 + total * total) + 0.01 * xp.log(x) * xp.exp(-y)

    both = ad.vmap(ad.value_and_grad(density, argnums=(0, 1)))
    return both, tuple(rng().uniform(1, 35, (3, 500_000)))


@workload
def reaction_diffusion(ad, xp, lax):
    """200 Gray-Scott steps on a periodic 256 x 256 grid, written with roll."""

    def laplacian(a):
        return sum(xp.roll(a, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * a

    def run(u, v):
        def step(_, state):
            u, v = state
            reaction = u * v * v
            return (
                u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u),
                v + 0.08 * laplacian(v) + reaction - 0.095 * v,
            )

        return lax.fori_loop(0, 200, step, (u, v))

    return run, (rng().uniform(0.5, 1, (256, 256)), rng().uniform(0, 0.25, (256, 256)))


@workload
def recurrent_gradient(ad, xp, lax):
    """Gradient of a gated recurrent network: 100 steps, 32 sequences, 64 units."""

    def loss(weights, inputs):
        w, u, bias = weights

        def step(h, x):
            from_input, from_state = x @ w + bias, h @ u
            reset = 1 / (1 + xp.exp(-from_input[:, :64] - from_state[:, :64]))
            update = 1 / (1 + xp.exp(-from_input[:, 64:128] - from_state[:, 64:128]))
            candidate = xp.tanh(from_input[:, 128:] + reset * from_state[:, 128:])
            h = (1 - update) * h + update * candidate
            return h, h

        return xp.mean(lax.scan(step, xp.zeros((32, 64), inputs.dtype), inputs)[1] ** 2)

    def normal(*shape):
        return (rng().normal(size=shape) / 5).astype(np.float32)

    return ad.grad(loss), ([normal(16, 192), normal(64, 192), normal(192)], normal(100, 32, 16))


@workload
def option_greeks(ad, xp, lax):
    """An Asian option's price and its gradient, from 10,000 Heston paths of 100 steps."""

    def price(p, noise):
        def path(shocks, dt=0.01):
            def step(state, z):
                log_spot, variance = state
                root = xp.sqrt(xp.maximum(variance, 1e-8) * dt)
                log_spot = log_spot + (p[0] - variance / 2) * dt + root * z[0]
                variance = variance + p[1] * (p[2] - variance) * dt + p[3] * root * z[1]
                return (log_spot, variance), xp.exp(log_spot)

            return xp.maximum(lax.scan(step, (xp.zeros(()), p[2]), shocks)[1].mean() - 1, 0)

        return ad.vmap(path)(noise).mean()

    return ad.value_and_grad(price), (
        np.array([0.03, 1.5, 0.04, 0.2]),
        rng().normal(size=(10_000, 100, 2)),
    )


@workload
def arm_jacobians(ad, xp, lax):
    """The Jacobian of a six-joint arm's tip, for 20,000 poses."""

    def tip(angles):
        frame, position = xp.eye(3), xp.zeros(3)
        for joint in range(6):
            c, s = xp.cos(angles[joint]), xp.sin(angles[joint])
            turn = xp.array([[c, -s, 0.0], [s, c, 0.0], [0.0, 0.0, 1.0]])
            frame = frame @ (turn if joint % 2 else turn[::-1, ::-1])
            position = position + frame @ xp.array([0.3, 0.1, 0.2])
        return position

    return ad.vmap(ad.jacfwd(tip)), (rng().normal(size=(20_000, 6)),)


@workload
def small_factorisations(ad, xp, lax):
    """10,000 Gaussian log-densities in six dimensions, by a Cholesky written out with updates."""

    def log_density(cov, x):
        lower = xp.zeros_like(cov)
        for j in range(6):
            column = cov[j:, j] - lower[j:, :j] @ lower[j, :j]
            lower = lower.at[j:, j].set(column / xp.sqrt(column[0]))
        for j in range(6):
            x = x.at[j].set((x[j] - lower[j, :j] @ x[:j]) / lower[j, j])
        return -0.5 * x @ x - xp.sum(xp.log(xp.diagonal(lower)))

    a = rng().normal(size=(10_000, 6, 6))
    return ad.vmap(log_density), (a @ a.transpose(0, 2, 1) + np.eye(6), a[:, 0].copy())


@workload
def attention_gradient(ad, xp, lax):
    """Gradient of causal self-attention with layer normalisation: 16 heads of 128 x 32."""

    def loss(q, k, v):
        q = (q - q.mean(-1, keepdims=True)) / xp.sqrt(q.var(-1, keepdims=True) + 1e-5)
        scores = xp.where(np.tri(128, dtype=bool), xp.einsum("hid,hjd->hij", q, k) / 6, -1e9)
        weights = xp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
        return xp.sum(xp.einsum("hij,hjd->hid", weights / weights.sum(-1, keepdims=True), v) ** 2)

    return ad.grad(loss, (0, 1, 2)), tuple(rng().normal(size=(3, 16, 128, 32)).astype(np.float32))


@workload
def lattice_boltzmann(ad, xp, lax):
    """50 steps of nine-velocity lattice Boltzmann flow on 200 x 100 cells, around obstacles."""
    velocities = np.array([(x, y) for x in (0, 1, -1) for y in (0, 1, -1)])
    weights = np.array([4 / 9, 1 / 9, 1 / 36])[np.abs(velocities).sum(1)]
    opposite = np.array([0, 2, 1, 6, 8, 7, 3, 5, 4])

    def run(f, solid):
        def step(_, f):
            density = f.sum(-1, keepdims=True)
            u = f @ velocities.astype(float) / density
            along = 3 * u @ velocities.T.astype(float)
            speed = 1.5 * xp.sum(u * u, -1, keepdims=True)
            relaxed = f - (f - density * weights * (1 + along + along**2 / 2 - speed)) / 0.8
            f = xp.where(solid[..., None], f[..., opposite], relaxed)
            moved = [
                xp.roll(f[..., n], tuple(c), (0, 1)) for n, c in enumerate(velocities.tolist())
            ]
            return xp.stack(moved, -1)

        return lax.fori_loop(0, 50, step, f)

    return run, (
        weights * rng().uniform(0.99, 1.01, (200, 100, 9)),
        rng().random((200, 100)) < 0.05,
    )


@workload
def hidden_markov_gradient(ad, xp, lax):
    """Gradient of a hidden Markov model's likelihood in log space: 2,000 steps, 16 states."""

    def log_sum_exp(z, axis):
        top = lax.stop_gradient(z.max(axis=axis, keepdims=True))
        return xp.log(xp.exp(z - top).sum(axis=axis)) + top.squeeze(axis)

    def likelihood(transition, emission, symbols):
        transition = transition - log_sum_exp(transition, 1)[:, None]

        def step(belief, symbol):
            return log_sum_exp(belief[:, None] + transition, 0) + emission[:, symbol], None

        return log_sum_exp(lax.scan(step, xp.zeros(16), symbols)[0], 0)

    arguments = (
        rng().normal(size=(16, 16)),
        rng().normal(size=(16, 30)),
        rng().integers(0, 30, 2000),
    )
    return ad.grad(likelihood, (0, 1)), arguments
