"""Plots of reports, and of a text's surprise. Requires the `plot` extra."""

from collections.abc import Hashable, Mapping

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from jppl import Comparison, Report, Scores
from jppl._reports import metrics, tables
from jppl._reports.surprise import surprise_html

__all__ = ["intervals", "nll_by_position", "surprise_html"]

_BIN_COUNT = 24


def nll_by_position[Name: Hashable](
    reports: Report | Mapping[Name, Report], ax: Axes | None = None
) -> Axes:
    """The mean NLL against the length of the context, for a report or for several by name.

    The band spans two standard errors each way, with tokens taken as independent.
    """
    ax = ax or plt.subplots(figsize=(6, 3.5), layout="constrained")[1]
    lines = []
    for report in reports.values() if isinstance(reports, Mapping) else [reports]:
        if not report._position_sums.size:
            raise ValueError(
                f"A report of `protocol` {report.protocol!r} has no positions to plot."
            )
        # Single positions are noisy, so they are pooled in bins of equal width on the axis.
        counts, *sums = report._position_sums
        starts = (
            np.unique(np.geomspace(1, len(counts) + 1, _BIN_COUNT, endpoint=False).astype(int)) - 1
        )
        context = np.arange(1, len(counts) + 1) * counts
        tokens, *sums = np.add.reduceat([counts, context, *sums], starts, axis=1)
        x, y, squares = metrics.divide(sums, tokens)[:, tokens > 0]
        lines += ax.plot(x, y, marker=".")
        with np.errstate(invalid="ignore"):
            margin = 2 * np.sqrt(
                metrics.divide(np.maximum(squares - y**2, 0), tokens[tokens > 0] - 1)
            )
        ax.fill_between(
            x, y - margin, y + margin, color=lines[-1].get_color(), alpha=0.2, linewidth=0
        )
    ax.set_xscale("log", base=2)
    longest = ax.dataLim.x1
    powers = 2 ** np.arange(0, np.log2(longest) + 0.1, 1 + (longest > 2**11)).astype(int)
    ax.set_xticks(range(1, int(longest) + 1) if longest <= 8 else powers)
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.xaxis.set_minor_locator(ticker.NullLocator())
    ax.set(xlabel="tokens of context", ylabel="mean NLL (nats), ± 2 standard errors")
    if isinstance(reports, Mapping):
        for text in ax.legend(lines, tables.format_labels(reports), frameon=False).get_texts():
            text.set_parse_math(False)
    return ax


def intervals[Name: Hashable](
    results: Report | Mapping[Name, Scores | Comparison],
    ax: Axes | None = None,
    level: float = 0.95,
    *,
    metric: str = "perplexity",
) -> Axes:
    """A point and interval for each of a report's groups, or each named report or comparison.

    Args:
        metric: For reports, "perplexity", on a logarithmic axis, or "bits_per_byte".
    """
    if isinstance(results, Mapping):
        names, rows = tables.format_labels(results), list(results.values())
    else:
        groups = results.by_group
        names = [*tables.format_labels(groups, reserved="(all)"), "(all)"]
        rows = [*groups.values(), results]
    kinds = {row.metric if isinstance(row, Comparison) else "reports" for row in rows}
    if len(kinds) != 1:
        raise ValueError(f"One axis shows one metric, but `results` has {sorted(kinds)}.")
    points = []
    for name, row in zip(names, rows, strict=True):
        if isinstance(row, Comparison):
            points.append((row.interval(level), row.difference))
        elif metric in row.withheld:
            raise ValueError(f"`metric` {metric!r} is withheld for {name}: {row.withheld[metric]}.")
        else:
            points.append((row.interval(level, metric), getattr(row, metric)))
    ax = ax or plt.subplots(figsize=(6, 1 + 0.35 * len(rows)), layout="constrained")[1]
    for y, (bounds, value) in enumerate(points):
        ax.plot(bounds, [y, y], color="C0", marker="|")
        ax.plot(value, y, "C0o")
    ax.set_yticks(range(len(rows)), names, parse_math=False)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    label = metric.replace("_", " ")
    if kinds != {"reports"}:
        ax.axvline(0, color="gray", linewidth=0.8)
        label = f"difference in {'nats per token' if kinds == {'mean_nll'} else 'bits per byte'}"
    elif metric == "perplexity":
        _set_log_scale(ax)
    ax.set_xlabel(f"{label}, with {100 * level:g}% interval")
    return ax


def _set_log_scale(ax: Axes) -> None:
    """A logarithmic x axis with a few plain numbers, however much or little it spans."""
    ax.set_xscale("log")
    low, high = ax.get_xlim()
    if high < 1000 * low:
        rounded = ticker.LogLocator(subs=(1, 2, 5))
        ax.xaxis.set_major_locator(rounded if high > 8 * low else ticker.MaxNLocator(6))
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.xaxis.set_minor_locator(ticker.NullLocator())
