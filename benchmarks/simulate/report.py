"""Each policy's results, as a table or a plot."""

from pathlib import Path
from typing import TypeAlias

from benchmarks.simulate.replay import OURS

Results: TypeAlias = dict[str, dict[str, float | None]]

_COLUMNS = {
    "hit_rate": ("Reused", ".1%"),
    "ttft_mean_s": ("First token, s", ".2f"),
    "ttft_p99_s": ("p99, s", ".2f"),
    "slo_attainment": ("Met objective", ".1%"),
    "mean_replicas": ("Mean replicas", ".1f"),
    "refused": ("Too long", "d"),
    "snapshot_share": ("Snapshots, at most", ".1%"),
    "capacity": ("Capacity", ".2f"),
    "sessions_per_hour": ("Sessions an hour", ".0f"),
    "replicas_needed": ("Replicas needed", "d"),
}


def table(results: Results) -> str:
    keys = [key for key in _COLUMNS if key in next(iter(results.values()))]
    lines = ["  ".join([f"{'Simulated':14}", *(_COLUMNS[key][0] for key in keys)])]
    for policy, result in results.items():
        cells = [_cell(key, result[key]).rjust(len(_COLUMNS[key][0])) for key in keys]
        lines.append("  ".join([f"{policy:14}", *cells]))
    return "\n".join(lines)


def plot(results: Results, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    first = "capacity" if "capacity" in next(iter(results.values())) else "slo_attainment"
    policies = sorted(results, key=lambda policy: results[policy][first] or 0)
    colours = ["#d9480f" if policy == OURS else "#adb5bd" for policy in policies]
    figure = Figure(figsize=(10, 1.2 + 0.3 * len(policies)), layout="constrained")
    figure.suptitle(title)
    for axes, key in zip(
        figure.subplots(1, 3, sharey=True), (first, "hit_rate", "ttft_mean_s"), strict=True
    ):
        values = [results[policy][key] or 0 for policy in policies]
        bars = axes.barh(policies, values, color=colours)
        axes.bar_label(bars, [_cell(key, value) for value in values], padding=3)
        axes.set(title=_COLUMNS[key][0], xticks=[], xlim=(0, 1.25 * max(values) or 1))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _cell(key: str, value: float | None) -> str:
    return "none suffice" if value is None else format(value, _COLUMNS[key][1])
