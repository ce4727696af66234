"""Small models in the styles that people write, whose values and gradients must be Python's."""

import abc
import collections
import dataclasses
import math
import typing

import numba
import numpy as np
import pytest
from numba.experimental import jitclass
from scipy import fft, linalg, ndimage, signal, stats

import ferrule
from ferrule import imperative

pytestmark = pytest.mark.slow
P = np.array([0.43, 0.61, 0.27])


class Flux(abc.ABC):
    @abc.abstractmethod
    def __call__(self, left, right): ...


@dataclasses.dataclass(frozen=True, slots=True)
class HartenLaxVanLeer(Flux):
    gravity: float

    def exact(self, u):
        depth, discharge = u
        return np.array([discharge, discharge**2 / depth + self.gravity * depth**2 / 2])

    def __call__(self, left, right):
        speeds = [(u[1] / u[0], math.sqrt(self.gravity * u[0])) for u in (left, right)]
        low, high = min(v - c for v, c in speeds), max(v + c for v, c in speeds)
        if low >= 0 or high <= 0:
            return self.exact(left if low >= 0 else right)
        mean = high * self.exact(left) - low * self.exact(right)
        return (mean + low * high * (right - left)) / (high - low)


def dam_break(p):
    x, dx = np.linspace(0, 1, 20, retstep=True)
    u, fluxes, flux, t = np.zeros((2, 22)), np.empty((2, 21)), HartenLaxVanLeer(9.81 * p[2]), 0
    u[0, 1:-1] = np.where(x < 0.5, 1 + p[0], p[1])
    while t < 0.05:
        u[:, 0], u[:, -1] = u[:, 1], u[:, -2]
        u[1, [0, -1]] *= -1
        dt = min(0.4 * dx / np.max(abs(u[1] / u[0]) + np.sqrt(flux.gravity * u[0])), 0.05 - t)
        for i in range(21):
            fluxes[:, i] = flux(u[:, i], u[:, i + 1])
        u[:, 1:-1] -= dt / dx * np.diff(fluxes)
        t += dt
    return np.trapezoid(u[0, 1:-1] ** 2, x)


class Kalman:
    def __init__(self, **matrices):
        self.__dict__.update(matrices, x=np.zeros((2, 1)), P=np.eye(2), likelihood=0)

    def predict(self):
        self.x, self.P = self.F @ self.x, self.F.dot(self.P).dot(self.F.T) + self.Q
        return self

    def update(self, z):
        if np.isnan(z):
            return
        y, S = z - self.H @ self.x, self.H @ self.P @ self.H.T + 0.3
        gain = linalg.cho_solve(linalg.cho_factor(S), self.H @ self.P).T
        self.x += gain @ y
        self.P -= gain @ S @ gain.T
        self.likelihood += stats.multivariate_normal.logpdf(y.flatten(), cov=S)


def filter_with_a_gap(p):
    F = linalg.expm(np.array([[0, 1], [-p[0], -0.1]]) / 10)
    kalman = Kalman(F=F, H=np.array([[1.0, 0]]), Q=np.diag(p[1:]))
    for z in np.where(np.arange(30) == 7, np.nan, np.sin(np.arange(30))):
        kalman.predict().update(z)
    return float(kalman.likelihood)


class Bar(typing.NamedTuple):
    start: int
    end: int
    area: float

    def add_to(self, stiffness, nodes):
        along = np.subtract(nodes[self.end], nodes[self.start])
        length, places = np.hypot(*along), [2 * n + k for n in self[:2] for k in (0, 1)]
        cosines = np.r_[along, -along] / length
        stiffness[np.ix_(places, places)] += self.area / length * np.outer(cosines, cosines)


def truss(p):
    nodes, stiffness = [(0, 0), (1, 0), (2, 0), (0.5, p[0]), (1.5, p[0])], np.zeros((10, 10))
    for a, b in (0, 1), (1, 2), (0, 3), (1, 3), (1, 4), (2, 4), (3, 4):
        Bar(a, b, p[1] if b - a == 1 else p[2]).add_to(stiffness, nodes)
    np.testing.assert_allclose(stiffness, stiffness.T)
    free = np.setdiff1d(np.arange(10), [0, 1, 5])
    return linalg.solve(stiffness[free][:, free], (free == 3) * 1.0)[1]


def catchment(p):
    stores, flows, recent = {"snow": 0, "soil": 10.0}, [], collections.deque([0.0] * 3, maxlen=3)
    for rain, warmth in zip(np.arange(9) % 3, 5 * np.cos(np.arange(9)), strict=True):
        melt = -rain if warmth < 0 else min(stores["snow"], p[0] * warmth)
        stores["snow"] -= melt
        stores["soil"] += rain + melt
        recent.append(p[2] * stores["soil"] ** p[1])
        flows.append(sum(recent) / len(recent))
    return np.var(flows)


def wave_packet(p):
    x, k = np.arange(-8, 8, 0.25), 2 * np.pi * fft.fftfreq(64, 0.25)
    psi = np.exp(-((x - p[0]) ** 2)).astype(complex)
    for _ in range(30):
        psi *= np.exp(-0.01j * (x * x * p[1] + p[2] * abs(psi) ** 2))
        psi = fft.ifft(np.exp(-0.01j * k * k) * fft.fft(psi))
    return np.vdot(psi, x * psi).real


def numba_classes_and_signatures():
    @jitclass([("total", numba.float64)])
    class Squares:
        def __init__(self):
            self.total = 0.0

        def add(self, value):
            self.total += value * value

    @numba.guvectorize(["void(f8[:], f8, f8[:], f8[:])"], "(n),()->(n),()")
    def smoothed(x, weight, out, last):
        out[0] = x[0]
        for i in range(1, len(x)):
            out[i] = weight * x[i] + (1 - weight) * out[i - 1]
        last[0] = out[-1]

    def model(p):
        squares, (rows, lasts) = Squares(), smoothed(np.outer(p, np.arange(8.0)), p[0])
        for value in lasts:
            squares.add(value)
        return squares.total + rows.sum()

    return model


@pytest.mark.parametrize(
    "model", [dam_break, filter_with_a_gap, truss, catchment, wave_packet, None]
)
def test_values_and_gradients(model):
    model, step = model or numba_classes_and_signatures(), 1e-6 * np.array([1, 0.7, -0.4])
    value, gradient = ferrule.jit(ferrule.value_and_grad(imperative(model)))(P)
    assert np.isclose(value, model(P), rtol=1e-12)
    assert np.isclose(gradient @ step, (model(P + step) - model(P - step)) / 2, rtol=1e-6, atol=0)


WEIGHTS = np.arange(12.0).reshape(3, 4) ** 2


@pytest.mark.parametrize("mode", ["reflect", "mirror", "nearest", "wrap", "constant"])
@pytest.mark.parametrize(
    "apply",
    [
        lambda x, mode: ndimage.convolve(x, WEIGHTS, mode=mode, origin=(1, -1)),
        lambda x, mode: ndimage.correlate1d(x, WEIGHTS[1], 0, mode=mode),
        lambda x, mode: ndimage.laplace(x, mode=mode) + ndimage.sobel(x, 0, mode=mode),
        lambda x, mode: ndimage.gaussian_filter(x, (2.5, 1), order=(0, 1), mode=mode),
        lambda x, mode: ndimage.gaussian_laplace(x, 0.7, mode=mode, truncate=6),
        lambda x, mode: ndimage.uniform_filter(x, (4, 3), mode=mode),
    ],
)
def test_image_filters(apply, mode):
    x = np.random.default_rng(0).normal(size=(7, 9))
    found = imperative(apply)(ferrule.numpy.asarray(x), mode)
    np.testing.assert_allclose(found, apply(x, mode), atol=1e-12)


def test_recursive_filters():
    def filtered(x):
        y, state = signal.lfilter([1, 2, x[0, 0]], [4, 1], x, axis=0, zi=np.ones((2, 9)))
        return y + signal.lfilter([0.5], 2, x) + signal.lfilter(*signal.butter(3, 0.2), x), state

    x = np.random.default_rng(0).normal(size=(7, 9))
    for found, expected in zip(ferrule.jit(imperative(filtered))(x), filtered(x), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)
