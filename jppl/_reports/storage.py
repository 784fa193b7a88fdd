"""The stored formats: strict JSON, versions, migrations and validation."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from jppl._reports import intervals
from jppl._reports.accumulator import Table
from jppl._reports.documents import UNKNOWN, Group, Label, Record, check_group, check_label
from jppl._reports.protocol import AnyProtocol, Protocol

REPORT_VERSION = 3
MIN_NLL = -0.02  # `Probs` may sum to a little over 1, and rounding can go a little below 0.
_POSITION_KEYS = "position_tokens", "position_nats", "position_squared_nats"


class Mergeable(abc.ABC):
    """A result that equals another with the same stored form, and works with the built-in `sum`."""

    @abc.abstractmethod
    def to_dict(self) -> dict[str, Any]: ...

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mergeable) and self.to_dict() == other.to_dict()

    def __radd__(self, other: int) -> Self:
        return self if isinstance(other, int) and other == 0 else NotImplemented


def to_json(value: Any) -> Any:
    """Replace arrays and tuples with lists, NaN with None, and infinity with "inf"."""
    if isinstance(value, Protocol):
        return dataclasses.asdict(value)
    if isinstance(value, dict):
        return {str(key): to_json(each) for key, each in value.items()}
    if isinstance(value, np.ndarray):
        is_strict = value.dtype.kind != "f" or np.isfinite(value).all()
        return value.tolist() if is_strict else to_json(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(to_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def to_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: to_tuples(each) for key, each in value.items()}
    return tuple(map(to_tuples, value)) if isinstance(value, list) else value


@contextlib.contextmanager
def reading(data: Any, kind: str, latest_version: int) -> Iterator[int]:
    """Yields the format version, and reports any failure inside as a damaged file."""
    version = data.get("format_version") if isinstance(data, dict) else None
    if not (isinstance(version, int) and 1 <= version <= latest_version):
        raise ValueError(
            f"`format_version` is {version!r}; expected at most {latest_version}. Pass the result "
            f"of `{kind}.to_dict()`, and upgrade jppl if a later release saved it."
        )
    try:
        yield version
    except (LookupError, TypeError) as error:
        raise ValueError(f"The saved {kind} is incomplete: {error!r}.") from error
    except (ValueError, OverflowError) as error:
        raise ValueError(f"The saved {kind} is damaged: {error}") from error


def require(condition: Any, message: str) -> None:
    if not np.all(condition):
        raise ValueError(f"{message}.")


def read_integers(state: Any, key: str, minimum: int = 0) -> np.ndarray:
    values = np.array(state[key])
    is_integer = values.ndim == 1 and (values.dtype.kind == "i" or not values.size)
    require(is_integer and values >= minimum, f"`{key}` must list integers from {minimum} up")
    return values.astype(np.int64)


def read_sums(state: Any, key: str, token_counts: np.ndarray) -> np.ndarray:
    sums = np.array(state[key], np.float64)
    require(sums.shape == token_counts.shape, f"`{key}` has the wrong length")
    is_valid = np.where(token_counts > 0, sums >= MIN_NLL * token_counts, sums == 0)
    require(is_valid, f"`{key}` has a sum that is negative, missing or of no tokens")
    return sums


def read_protocol(value: Any) -> AnyProtocol:
    return value if isinstance(value, AnyProtocol) else Protocol.create(**value)


def read_record(state: Any) -> Record:
    id, group, *counts = Record(**state)
    require([type(x) is int and x >= UNKNOWN for x in counts], "`record` has an invalid count")
    return Record._make([check_label("id", id), check_group(group), *counts])


def write_report(
    table: Table, part_nll: np.ndarray, stat_structure: Any, position_sums: np.ndarray
) -> dict[str, Any]:
    indices: dict[Group, int] = {}
    group = np.array([indices.setdefault(name, len(indices)) for name in table["group"]])
    columns = table | {"group": group}
    counts, *sums = position_sums
    return {
        "stat_structure": stat_structure,
        "stat_sums": columns.pop("stats").T,
        "documents": columns,
        "part_nats": part_nll,
        "groups": list(indices),
        **dict(zip(_POSITION_KEYS, [counts.astype(np.int64), *sums], strict=True)),
    }


def read_report(data: Any) -> tuple[AnyProtocol, Table, np.ndarray, Any, np.ndarray]:
    with reading(data, "Report", REPORT_VERSION) as version:
        protocol, state = read_protocol(data["protocol"]), data["state"]
        if version < 2:
            state = _migrate_format_1(state, data["protocol"]["bos_id"])
        if version < 3:
            state = state | {"stat_structure": None, "stat_sums": []}
        table, stat_structure = _read_table(state), to_tuples(state["stat_structure"])
        part_nll = read_sums(state, "part_nats", intervals.count_part_tokens(table))
        counts = read_integers(state, "position_tokens")
        nll = read_sums(state, "position_nats", counts)
        position_sums = np.array([counts, nll, state["position_squared_nats"]], np.float64)
        is_consistent = not isinstance(protocol, Protocol) or (
            len(counts) <= protocol.window
            and counts.sum() == table["tokens"].sum()
            and np.isclose(part_nll.sum(), nll.sum(), rtol=1e-6, atol=1e-6)
        )
        stat_indices = sorted(jax.tree.leaves(stat_structure))
        is_consistent &= stat_indices == list(range(len(state["stat_sums"])))
        require(is_consistent, "its tables do not agree with each other")
    return protocol, table, part_nll, stat_structure, position_sums


def _read_table(state: Any) -> Table:
    columns, may_be_unknown = state["documents"], ("bytes", "words", "text_crc32")
    table = {
        name: read_integers(columns, name, UNKNOWN if name in may_be_unknown else 0)
        for name in (*Record._fields[1:], "parts")
    }
    table["id"] = ids = np.fromiter(columns["id"], object)
    table["group"] = np.fromiter(map(check_group, state["groups"]), object)[table["group"]]
    sums = np.array(state["stat_sums"], np.float64)
    table["stats"] = sums.reshape(len(sums), len(ids)).T
    require([isinstance(id, Label) for id in ids], "an `id` is not a str or an int")
    require(len(set(map(len, table.values()))) == 1, "its columns differ in length")
    require(np.isin(table["parts"], intervals.PART_COUNTS), "`parts` is not a power of two")
    return table


def _migrate_format_1(state: dict[str, Any], bos_id: int | None) -> dict[str, Any]:
    """Format 1 has no ids, masks or squares, and lists every position of the window."""
    count, counts = len(state["documents"]["tokens"]), np.trim_zeros(state["position_tokens"], "b")
    added = {"id": [None] * count, "skipped": [int(bos_id is None)] * count}
    return state | {
        "documents": state["documents"] | added,
        "position_tokens": counts,
        "position_nats": state["position_nats"][: len(counts)],
        "position_squared_nats": [None if tokens else 0.0 for tokens in counts],
    }
