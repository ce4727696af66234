"""Draw the run-time ratios that `compare.py --json` wrote: python chart.py PICTURE JSON..."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

picture, *files = sys.argv[1:]
figure = Figure(figsize=(10, 4), layout="constrained")
for axes, file in zip(figure.subplots(1, len(files), squeeze=False)[0], files, strict=True):
    ratios = {
        name: row["run"] for name, row in json.loads(Path(file).read_text())["ratios"].items()
    }
    names = sorted(ratios, key=ratios.get)
    bars = axes.barh(names, [ratios[name] - 1 for name in names], left=1)
    axes.bar_label(bars, [f"{ratios[name]:.1f}" for name in names], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.5, 150), title=Path(file).stem.replace("_", " "))
    axes.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
    axes.set_xlabel("JAX's run time over Ferrule's")
figure.savefig(picture, dpi=100)
