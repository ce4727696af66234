"""Tell two spirals apart with a parametrized network, then look inside it with `reap`.

Run: python examples/spirals.py
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import ferrule
import ferrule.numpy as xp
from ferrule import lax, nn, random
from ferrule.interpreters import reap, sow

STEPS = 600
optimizer = nn.Adam(learning_rate=0.01)


def spirals(seed, count=300):
    rng = np.random.default_rng(seed)
    labels, radius = rng.integers(2, size=count), rng.uniform(0.3, 2, count)
    angle = 3 * radius + np.pi * labels
    points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    return points + rng.normal(0, 0.05, points.shape), labels


@nn.parametrized
def network(x, training=False):
    for _ in range(2):
        x = sow(nn.relu(nn.Dense(32)(x)), tag="probe", name="hidden", mode="append")
    return nn.Dense(2, name="readout")(nn.Dropout(0.1)(x, training))


def loss(parameters, points, labels, key):
    scores = network.apply(parameters, points, training=True, key=key)
    return -xp.mean(xp.sum(nn.one_hot(labels, 2) * nn.log_softmax(scores), axis=1))


@ferrule.jit
def train(parameters, points, labels, key):
    def step(carry, key):
        parameters, state = carry
        value, gradients = ferrule.value_and_grad(loss)(parameters, points, labels, key)
        return optimizer.step(parameters, gradients, state), value

    start = parameters, optimizer.init(parameters)
    (parameters, _), losses = lax.scan(step, start, random.split(key, STEPS))
    return parameters, losses


def save_picture(parameters, points, labels, path):
    x, y = np.meshgrid(*2 * [np.linspace(-2.2, 2.2, 200)])
    belief = nn.softmax(network.apply(parameters, np.stack([x, y], axis=-1)))[..., 1]
    figure = Figure(figsize=(4, 4), layout="constrained")
    axes = figure.subplots()
    axes.contourf(x, y, belief, cmap="coolwarm", alpha=0.4)
    axes.scatter(*points.T, c=labels, cmap="coolwarm", s=8)
    axes.set(title="Held-out points")
    figure.savefig(path, dpi=90)
    print(f"saved {path}")


def main():
    points, labels = spirals(seed=0)
    init_key, train_key = random.split(random.key(0))
    parameters = network.init_parameters(points, key=init_key)
    parameters, losses = train(parameters, points, labels, train_key)
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {STEPS} steps")

    path = Path("out/spirals.npz")
    path.parent.mkdir(exist_ok=True)
    nn.save_parameters(path, parameters)
    parameters = nn.load_parameters(path)
    print(f"saved {path}, with {', '.join(parameters)}")

    points, labels = spirals(seed=1)
    hidden = reap(network.apply, tag="probe")(parameters, points)["hidden"]
    print("share of active units, by layer:", np.mean(hidden > 0, axis=(1, 2)).round(2))
    save_picture(parameters, points, labels, path.with_suffix(".png"))
    accuracy = float(xp.mean(network.apply(parameters, points).argmax(axis=1) == labels))
    print(f"held-out accuracy: {accuracy:.3f}")
    return accuracy


if __name__ == "__main__":
    main()
