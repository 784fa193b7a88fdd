"""Plain-text tables."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

MAX_GROUP_ROWS = 12


def select_rows[T](total: T, groups: Mapping[Any, T]) -> dict[str, T]:
    """The total and the first groups, by printable name."""
    labels = list(groups)[:MAX_GROUP_ROWS]
    names = format_labels(labels, reserved="all")
    return {"all": total} | dict(zip(names, map(groups.__getitem__, labels), strict=True))


def format_table(names: Collection[str], columns: list[list[str]], group_count: int) -> list[str]:
    """Each column starts with its title. One that has no value is omitted."""
    columns = [["", *names], *(column for column in columns if set(column[1:]) != {"-"})]
    widths = [max(map(len, column)) for column in columns]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
        for row in zip(*columns, strict=True)
    ]
    if group_count > MAX_GROUP_ROWS:
        lines.append(f"... and {group_count - MAX_GROUP_ROWS:,} more in `by_group`")
    return lines


def format_numbers(values: Sequence[float | None], decimals: int) -> list[str]:
    """All in fixed point, or all in scientific notation if any is too large or too small."""
    magnitudes = [abs(x) for x in values if x and math.isfinite(x)]
    is_fixed = all(10 ** (2 - decimals) / 2 <= x < 1e7 for x in magnitudes)
    spec = f".{decimals}f" if is_fixed else ".2e"
    return ["-" if x is None or math.isnan(x) else format(x, spec) for x in values]


def format_intervals(intervals: Sequence[tuple[float, float]], decimals: int) -> list[str]:
    ends = format_numbers([end for interval in intervals for end in interval], decimals)
    pairs = zip(ends[::2], ends[1::2], strict=True)
    return ["-" if low == "-" else f"{low} to {high}" for low, high in pairs]


def format_labels(labels: Collection[object], reserved: str | None = None) -> list[str]:
    """Each label as one printable line. A string is quoted if it could be mistaken for another."""
    others = {reserved, *(str(label) for label in labels if not isinstance(label, str))}

    def is_unambiguous(name: str) -> bool:
        return name.isprintable() and name not in others and name[:1] not in ("", "'", '"')

    return [x if isinstance(x, str) and is_unambiguous(x) else repr(x) for x in labels]
