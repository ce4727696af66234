"""Carry a dye round an ocean basin, and ask how the wind's stirring changes what stays on top.

A step is that of an ocean model such as Veros: limited fluxes through the east, north and lower
face of each cell, masked by land, and then implicit mixing down every water column. Arrays are
(x, y, z), with z downwards. Two cells of land on every side complete the stencils.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import distance_transform_edt

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.science import superbee_flux

SHAPE, STEPS, DT = (64, 40, 12), 360, 4 * 3600.0

# Cells are narrowest in the west and thinnest at the surface. Lengths are in metres.
widths = np.ix_(
    np.geomspace(15e3, 30e3, SHAPE[0]), np.full(SHAPE[1], 20e3), np.geomspace(10, 200, SHAPE[2])
)
volume = widths[0] * widths[1] * widths[2]
x, y, z = (np.cumsum(w, axis) - w / 2 for axis, w in enumerate(widths))
z = z - widths[2][..., :2].sum()
seabed = 800 - 1100 * np.exp(-((x - 8e5) ** 2 + (y - 4e5) ** 2) / 1.2e5**2)  # rises to an island
wet = np.pad((z < seabed)[2:-2, 2:-2, 2:-2], 2)

# What is known at face i lies between cells i and i + 1.
masks = [wet & np.roll(wet, -1, axis) for axis in range(3)]
spacings = [(w + np.roll(w, -1, axis)) / 2 for axis, w in enumerate(widths)]
areas = [volume / w for w in widths]


def across(faces, axis):
    """What leaves each cell, less what enters it."""
    return faces - xp.roll(faces, 1, axis)


def currents():
    """A gyre and an overturning, from stream functions that vanish on land: no water is lost."""
    corners = masks[0] & np.roll(masks[0], -1, 1)
    offshore = np.dstack([distance_transform_edt(corners[..., k]) for k in range(SHAPE[2])])
    gyre = 4e4 * np.tanh(offshore / 10) * np.exp(-z / 400) * widths[2]
    edges = masks[0] & np.roll(masks[0], -1, 2)
    overturning = 2e4 * np.tanh(distance_transform_edt(edges, (0.2, 0.2, 1)) / 3) ** 2
    transports = -across(gyre, 1) + across(overturning, 2), across(gyre, 0), -across(overturning, 0)
    return [transport / area for transport, area in zip(transports, areas, strict=True)]


def step(dye, velocities, diffusivity):
    outflow = 0
    for axis in range(3):
        flux = superbee_flux(dye, velocities[axis], spacings[axis], DT, axis, masks[axis])
        outflow += across(flux * areas[axis], axis)
    dye -= DT * outflow / volume

    exchange = DT * diffusivity * masks[2] / spacings[2]
    above, below = xp.roll(exchange, 1, 2) / widths[2], exchange / widths[2]
    return lax.linalg.tridiagonal_solve(-above, 1 + above + below, -below, dye)


def share_on_top(wind, start, velocities):
    """How much of the dye ends in the top layer of water, and the whole field."""
    diffusivity = 1e-5 + wind * 5e-3 * np.exp(-z / 15)
    end = lax.fori_loop(0, STEPS, lambda _, dye: step(dye, velocities, diffusivity), start)
    return (end * volume)[..., 2].sum() / (start * volume).sum(), end


def save_picture(start, end, path):
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    days, north = STEPS * DT / 86400, np.argmax(np.sum(end, axis=(0, 2)))
    panels = [
        ("The surface at first", "km north", y / 1e3, start, np.s_[..., 2]),
        (f"The surface after {days:.0f} days", "km north", y / 1e3, end, np.s_[..., 2]),
        (f"{z.flat[6]:.0f} m down", "km north", y / 1e3, end, np.s_[..., 6]),
        (f"The section at {y.flat[north] / 1e3:.0f} km north", "m up", -z, end, np.s_[:, north]),
    ]
    for axes, (title, label, up, dye, cut) in zip(figure.subplots(2, 2).flat, panels, strict=True):
        water = np.where(wet, dye, np.nan)[cut].T
        figure.colorbar(axes.pcolormesh(x.ravel() / 1e3, up.ravel(), water))
        axes.set(title=title, xlabel="km east", ylabel=label, facecolor="tan")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"saved {path}")


def main():
    start = wet * (z < 60) * (np.hypot(x - 1.2e5, y - 4.5e5) < 8e4).astype(float)
    velocities = currents()

    @ferrule.jit
    def run(wind):
        return ferrule.jvp(lambda wind: share_on_top(wind, start, velocities), (wind,), (1.0,))

    (share, end), (derivative, _) = run(1.0)
    (stirred, _), _ = run(1.0 + 1e-6)

    save_picture(start, np.asarray(end), Path("out/ocean_tracer.png"))
    print(f"relative change of the total: {(end * volume).sum() / (start * volume).sum() - 1:.1e}")
    print(f"dye on land: {abs(end * ~wet).max()}")
    print(f"share on top: {share:.4f}")
    print(f"its derivative by the wind: {derivative:.5g}")
    print(f"the same by a finite difference: {(stirred - share) / 1e-6:.5g}")


if __name__ == "__main__":
    main()
