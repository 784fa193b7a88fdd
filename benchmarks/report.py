"""Results as rows of a Markdown table. A ratio in brackets is jppl's speed-up."""

from collections.abc import Iterator

from benchmarks.measure import OTHER
from benchmarks.timing import LIMIT, Result

_WORST_COUNT = 10


def format_row(result: Result) -> str:
    cells = [f"{name} {', '.join(_format_cells(result, name))}" for name in result.temporary_mib]
    return f"| {' | '.join([result.case, *cells, *result.mismatches])} |"


def list_gaps(results: list[Result]) -> Iterator[str]:
    """The cases in which jppl does worst."""
    for peer in ("plain", OTHER):
        ratios = [(_compute_speedup(x, peer), format_row(x)) for x in results if peer in x.seconds]
        if len(ratios) > 1:
            slower_count = sum(ratio < 1 for ratio, _ in ratios)
            yield f"\njppl is slower than {peer} in {slower_count} of {len(ratios)}. Worst:"
            yield from (f"{ratio:5.2f}x {row}" for ratio, row in sorted(ratios)[:_WORST_COUNT])


def _format_cells(result: Result, name: str) -> Iterator[str]:
    if name in result.seconds:
        milliseconds, is_first = 1e3 * result.seconds[name], name == next(iter(result.seconds))
        ratio = "" if is_first else f" ({_compute_speedup(result, name):.2f}x)"
        yield f"{milliseconds:{'.0f' if milliseconds >= 100 else '.3g'}} ms{ratio}"
    if name != LIMIT and (mib := result.temporary_mib[name]) is not None:
        yield f"{mib:.0f} MiB"


def _compute_speedup(result: Result, name: str) -> float:
    return result.seconds[name] / next(iter(result.seconds.values()))
