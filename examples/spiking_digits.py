"""Train a spiking network to read handwritten digits.

Each pixel drives a layer of leaky integrate-and-fire neurons, whose spikes are counted to vote for
a digit. A spike is a step, with no useful derivative, so training pretends that it is smooth.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from tqdm import trange

import ferrule
import ferrule.numpy as xp
from ferrule import lax, random
from ferrule.science import lif

NEURONS, STEPS, LEAK = 256, 25, 0.9
EPOCHS, BATCH, LEARNING_RATE, PIXEL_NOISE = 60, 50, 0.003, 0.2


def surrogate(v, threshold):
    return 1 / (1 + 2 * abs(v - threshold)) ** 2


def simulate(weights, images):
    """The spikes of every neuron at every step, while each image is held before the eye."""
    drive = images @ weights["input"] + weights["bias"]
    current = xp.broadcast_to(drive[..., None], (*drive.shape, STEPS))
    spikes, _ = lif(current, v0=0, decay=LEAK, surrogate=surrogate)
    return spikes


def votes(weights, images):
    return simulate(weights, images).mean(axis=-1) @ weights["output"]


def loss(weights, images, labels):
    scores = ferrule.nn.log_softmax(votes(weights, images))
    return -scores[xp.arange(len(labels)), labels].mean()


@ferrule.jit
def accuracy(weights, images, labels):
    return (votes(weights, images).argmax(axis=1) == labels).mean()


@ferrule.jit
def train_epoch(state, key, images, labels):
    """One pass over the data in shuffled batches, with RMSProp: all of it is one native call."""

    def train_batch(state, batch):
        (weights, squares), (rows, noise) = state, batch
        grads = ferrule.grad(loss)(weights, images[rows] + PIXEL_NOISE * noise, labels[rows])
        squares = ferrule.tree.map(lambda s, g: 0.99 * s + 0.01 * g**2, squares, grads)
        weights = ferrule.tree.map(
            lambda w, g, s: w - LEARNING_RATE * g / xp.sqrt(s + 1e-8), weights, grads, squares
        )
        return (weights, squares), None

    order_key, noise_key = random.split(key)
    rows = random.permutation(order_key, len(labels)).reshape(-1, BATCH)
    return lax.scan(train_batch, state, (rows, random.normal(noise_key, (*rows.shape, 64))))[0]


def save_picture(curve, spikes, label, path):
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(range(1, EPOCHS + 1), curve, label=["training", "validation"])
    left.set(title="Learning curve", xlabel="epoch", ylabel="accuracy")
    left.legend()
    right.scatter(*np.nonzero(spikes.T), s=4, marker="|", color="black")
    right.set(title=f"Spikes for a held-out {label}", xlabel="step", ylabel="neuron")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"saved {path}")


def main():
    digits = load_digits()
    # The learning curve watches the validation digits. The held-out ones are scored once, last.
    parts = np.split(np.random.default_rng(0).permutation(len(digits.target)), [1200, 1437])
    training, validation, held_out = ((digits.data[p] / 16, digits.target[p]) for p in parts)

    input_key, output_key, *epoch_keys = random.split(random.key(0), 2 + EPOCHS)
    weights = {
        "input": random.normal(input_key, (64, NEURONS)) / 16,
        "bias": xp.zeros(NEURONS),
        "output": random.normal(output_key, (NEURONS, 10)) / 16,
    }
    state, curve = (weights, ferrule.tree.map(xp.zeros_like, weights)), []
    for epoch in (progress := trange(EPOCHS, desc="training", unit="epoch")):
        state = train_epoch(state, epoch_keys[epoch], *training)
        curve.append([float(accuracy(state[0], *part)) for part in (training, validation)])
        progress.set_postfix(validation=f"{curve[-1][1]:.3f}")

    spikes = np.asarray(simulate(state[0], held_out[0][0]))
    save_picture(curve, spikes, held_out[1][0], Path("out/spiking_digits.png"))
    print(f"held-out accuracy: {accuracy(state[0], *held_out):.3f}")


if __name__ == "__main__":
    main()
