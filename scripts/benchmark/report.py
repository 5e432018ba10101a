"""Rows as a Markdown table, a JSON file and a chart."""

import json
import statistics
from dataclasses import asdict
from pathlib import Path

import numpy as np

from .timing import Check, Row

COLUMNS = ("Job", "asyncgrad", "Rival", "Against", "Ratio", "Target", "PyTorch CUDA f16", "Check")
LEGEND = "Figures are medians ± half the range between quartiles. Ratio is the rival's time over ours."


class Report:
    """Prints each row as it is added, so an interrupted run loses nothing."""

    def __init__(self, setup: str) -> None:
        self.setup = setup
        self.rows: list[Row] = []
        print(f"{setup}\n{LEGEND}\n\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)

    @classmethod
    def read(cls, path: Path) -> "Report":
        saved = json.loads(path.read_text())
        report = cls(saved["setup"])
        for row in saved["rows"]:
            report.add(Row(**row | {"checks": [Check(**check) for check in row["checks"]]}))
        return report

    def add(self, row: Row, save_to: Path | None = None) -> None:
        self.rows.append(row)
        cells = [
            row.name,
            figure(row.ours, row.unit),
            figure(row.rival, row.unit),
            row.against,
            f"{row.ratio:.2f}x" if row.ratio else "",
            verdict(row),
            figure([row.pytorch] if row.pytorch else [], row.unit),
            "; ".join(check.note if check.passed else f"**FAILED** {check.note}" for check in row.checks),
        ]
        print(f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |", flush=True)
        if save_to:
            save_to.write_text(json.dumps({"setup": self.setup, "rows": [asdict(row) for row in self.rows]}))

    def draw(self, path: Path) -> None:
        """A bar for each row that has the peer beside it and right results, losses included."""
        from matplotlib.figure import Figure

        rows = [row for row in self.rows if row.against.startswith("peer")]
        rows = [row for row in rows if all(check.passed for check in row.checks)]
        ratios = [row.ratio or 0 for row in rows]
        chart = Figure(figsize=(8, 1.2 + 0.26 * len(rows)), layout="constrained")
        axes = chart.subplots()
        colours = ["#2a78c2" if ratio >= 1 else "#d1603d" for ratio in ratios]
        axes.bar_label(axes.barh([row.name for row in rows], ratios, color=colours), fmt="%.2fx", padding=3)
        axes.axvline(1, color="#444", linewidth=1, linestyle="--")
        axes.set_xlabel("Speed relative to ONNX Runtime WebGPU (dashed line)")
        axes.set_title(self.setup.partition(";")[0], fontsize=10)
        axes.margins(x=0.1, y=0.01)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        chart.savefig(path)


def figure(samples: list[float], unit: str) -> str:
    if not samples:
        return ""
    low, middle, high = np.percentile(samples, [25, 50, 75]) * (1000 if unit == "ms" else 1)
    text = f"{middle:,.0f}" if abs(middle) >= 100 else f"{middle:.3g}"
    spread = f" ±{(high - low) / 2 / middle:.0%}" if len(samples) > 1 and middle else ""
    return f"{text} {unit}".strip() + spread


def verdict(row: Row) -> str:
    if row.target and row.ratio:
        goal, met = f"{row.target:.2g}x", row.ratio >= row.target
    elif row.at_most is not None:
        goal, met = f"≤ {figure([row.at_most], row.unit)}", statistics.median(row.ours) <= row.at_most
    elif row.at_least is not None:
        goal, met = f"≥ {figure([row.at_least], row.unit)}", statistics.median(row.ours) >= row.at_least
    else:
        return ""
    return f"{goal}, {'met' if met else '**missed**'}"
