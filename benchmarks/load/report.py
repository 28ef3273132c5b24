"""Computes a run's throughput and latency, and shows several runs as a table or a plot."""

from collections import Counter
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from benchmarks.load.client import Reply

# By workload and then by target, a dict of figures for each repeat.
Results: TypeAlias = dict[str, dict[str, list[dict[str, Any]]]]

_LABELS = {
    "requests_per_s": "requests/s",
    "tokens_per_s": "tokens/s",
    "decode_tokens_per_s": "one stream's tokens/s",
    "first_token_p50_ms": "first token p50, ms",
    "first_token_p99_ms": "first token p99, ms",
    "inter_token_p50_ms": "inter-token p50, ms",
    "inter_token_p99_ms": "inter-token p99, ms",
    "longest_gap_ms": "longest gap, ms",
    "reuse_percent": "prompt reused, %",
    "met_percent": "met the objective, %",
    "mean_sessions": "mean sessions at once",
    "start_s": "start-up, s",
    "memory_mib": "memory, MiB",
}
TARGET_PERCENT = 90  # of the requests must meet the objective, for a load to count as carried


class Objective(NamedTuple):
    first_token_ms: float
    inter_token_ms: float  # a reply's mean

    def is_met(self, reply: Reply) -> bool:
        if reply.failure:
            return False
        first, last = reply.chunk_times[0], reply.chunk_times[-1]
        prompt = 1000 * (first - reply.sent_at) <= self.first_token_ms
        return prompt and 1000 * (last - first) <= self.inter_token_ms * max(1, _tokens(reply) - 1)


def summarize(
    replies: list[Reply], seconds: float, objective: Objective | None = None
) -> dict[str, Any]:
    """Throughput and latency of the replies that completed, and counts of those that failed.

    A chunk may hold several tokens, so inter-token latency is each reply's mean.
    """
    failures = Counter(reply.failure for reply in replies if reply.failure)
    figures: dict[str, Any] = {"requests": len(replies), "failed": dict(failures)}
    if objective:
        figures["met_percent"] = 100 * sum(map(objective.is_met, replies)) / len(replies)
    if session_s := sum(reply.session_s for reply in replies):
        figures["mean_sessions"] = session_s / seconds
    if not (completed := [reply for reply in replies if not reply.failure]):
        return figures
    tokens = [_tokens(reply) for reply in completed]
    figures |= {"requests_per_s": len(completed) / seconds, "tokens_per_s": sum(tokens) / seconds}
    figures |= _percentiles("first_token", [r.chunk_times[0] - r.sent_at for r in completed])
    streams = [(r.chunk_times, n - 1) for r, n in zip(completed, tokens, strict=True) if n > 1]
    if gaps := [later - earlier for times, _ in streams for earlier, later in pairwise(times)]:
        figures |= _percentiles("inter_token", [(times[-1] - times[0]) / n for times, n in streams])
        figures["decode_tokens_per_s"] = sum(n for _, n in streams) / sum(gaps)
        figures["longest_gap_ms"] = 1000 * max(gaps)
    if prompt := sum(reply.usage.get("prompt_tokens", 0) for reply in completed):
        details = (reply.usage.get("prompt_tokens_details") or {} for reply in completed)
        figures["reuse_percent"] = 100 * sum(d.get("cached_tokens", 0) for d in details) / prompt
    return figures


def _tokens(reply: Reply) -> int:
    return int(reply.usage.get("completion_tokens", len(reply.chunk_times)))


def _percentiles(name: str, seconds: list[float]) -> dict[str, float]:
    return {f"{name}_p{p}_ms": 1000 * float(np.percentile(seconds, p)) for p in (50, 99)}


def table(results: Results) -> str:
    """Each cell has the median of the repeats, their range, and the first target's ratio to it."""
    lines = []
    for workload, targets in results.items():
        rows, first = [[workload, *targets]], next(iter(targets.values()))
        for key, label in _LABELS.items():
            if any(key in run for runs in targets.values() for run in runs):
                rows.append([f"  {label}", *(_cell(key, runs, first) for runs in targets.values())])
        rows.append(["  failed", *map(_failures, targets.values())])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows] + [""]
    return "\n".join(lines)


def sessions_carried(results: Results, levels: dict[int, str]) -> str:
    """The most sessions at once that each target carried, with no miss at any lower level.

    `levels` gives the workload's name for each number of sessions.
    """
    lines = [f"Sessions at once with {TARGET_PERCENT}% of the turns meeting the objective:"]
    for target in next(iter(results.values())):
        verdict = f"fewer than {min(levels)}"
        for level, workload in sorted(levels.items()):
            if median(run["met_percent"] for run in results[workload][target]) < TARGET_PERCENT:
                break
            verdict = f"{level} or more" if level == max(levels) else str(level)
        lines.append(f"  {target}: {verdict}")
    return "\n".join(lines)


def _cell(key: str, runs: list[dict[str, Any]], first: list[dict[str, Any]]) -> str:
    if not (values := [run[key] for run in runs if key in run]):
        return "-"
    digits = 2 if median(values) < 10 else 0
    cell = f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
    ratios = [a[key] / b[key] for a, b in zip(first, runs, strict=True) if key in a and b.get(key)]
    return f"{cell} x{median(ratios):.2f}" if ratios and runs is not first else cell


def _failures(runs: list[dict[str, Any]]) -> str:
    failures = sum((Counter(run["failed"]) for run in runs), Counter[str]())
    kinds = "".join(f", {count} {kind}" for kind, count in failures.items())
    return f"{failures.total()} of {sum(run['requests'] for run in runs)}{kinds}"


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    keys = "tokens_per_s", "first_token_p50_ms", "longest_gap_ms"
    names = next(iter(results.values()))
    for axes, key in zip(figure.subplots(1, 3), keys, strict=True):
        for number, name in enumerate(names):
            values = [
                [run.get(key, np.nan) for run in targets[name]] for targets in results.values()
            ]
            low, middle, high = np.percentile(values, [0, 50, 100], axis=1)
            width = 0.8 / len(names)
            places = np.arange(len(results)) - 0.4 + width * (number + 0.5)
            axes.bar(places, middle, width, yerr=[middle - low, high - middle], label=name)
        axes.set_xticks(range(len(results)), results)
        axes.set(title=_LABELS[key], yscale="log" if key.endswith("_ms") else "linear")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(names))
    figure.savefig(path)
