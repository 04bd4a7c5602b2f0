"""Draws the speed ratios of a printed table: `python -m benchmarks.chart docs/performance.md OUT.png`."""

import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

ROW = re.compile(r"^\| ([^|]+) \| [^|]*tokens/s \| [^|]*tokens/s \| ([\d.]+)x \|", re.MULTILINE)

names, ratios = zip(*reversed(ROW.findall(Path(sys.argv[1]).read_text())), strict=True)
figure = Figure(figsize=(9, 0.32 * len(names) + 0.9), layout="constrained")
axes = figure.add_subplot(xlabel="tokens/s as a multiple of the peer's")
bars = axes.barh([name.replace("`", "") for name in names], list(map(float, ratios)))
axes.bar_label(bars, fmt="%.2f", padding=3)
axes.margins(x=0.1, y=0.01)
figure.savefig(sys.argv[2], dpi=100)
