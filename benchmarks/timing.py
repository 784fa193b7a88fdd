"""Interleaved timing, with a check that the contenders agree."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

LIMIT = "limit"  # The contender that does the least possible work, and gives no comparable value.
_SAMPLE_SECONDS = 0.04
_MAX_QUEUED_CALLS = 20


class Contender(NamedTuple):
    run: Callable[[], Any]
    temporary_mib: float | None = None
    tolerance: float = 1e-4  # Against the first contender, in relative norm.
    wait: Callable[[Any], Any] = jax.block_until_ready


class Result(NamedTuple):
    case: str
    seconds: dict[str, float]
    temporary_mib: dict[str, float | None]
    mismatches: tuple[str, ...] = ()  # The contenders whose results differ from jppl's.


def make_contender(call: jax.stages.Compiled, *args: Any, tolerance: float = 1e-4) -> Contender:
    memory = call.memory_analysis()
    assert memory is not None
    return Contender(lambda: call(*args), memory.temp_size_in_bytes / 2**20, tolerance)


def compile_contender(fn: Callable[..., Any], *args: Any) -> Contender:
    return make_contender(jax.jit(fn).lower(*args).compile(), *args)


def race(case: str, contenders: dict[str, Contender], rounds: int = 5) -> Result:
    """The median time of each, over rounds in which they alternate. The first is jppl."""
    mismatches = tuple(_find_mismatches(contenders))
    is_cpu = jax.default_backend() == "cpu"
    counts = {
        name: math.ceil(_SAMPLE_SECONDS / _time_calls(x, 1)) for name, x in contenders.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            if is_cpu:
                time.sleep(0.1)  # The previous contender's memory is freed in the background.
                if counts[name] > 1:  # Warm the caches.
                    _time_calls(contender, 1)
                seconds = [_time_calls(contender, 1) for _ in range(counts[name])]
                samples[name].append(statistics.mean(seconds))
            else:  # Calls are queued, as in a training loop, which hides their dispatch.
                samples[name].append(_time_calls(contender, min(counts[name], _MAX_QUEUED_CALLS)))
    return Result(
        case,
        {name: statistics.median(each) for name, each in samples.items()},
        {name: contender.temporary_mib for name, contender in contenders.items()},
        mismatches,
    )


def _time_calls(contender: Contender, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count - 1):
        contender.run()
    contender.wait(contender.run())
    return (time.perf_counter() - start) / count


def _find_mismatches(contenders: dict[str, Contender]) -> Iterator[str]:
    expected = None
    for name, contender in contenders.items():
        leaves = jax.tree.leaves(contender.run())
        if name == LIMIT or contender.tolerance == math.inf:
            continue
        # Ids are left out, since rounding may swap two that nearly tie.
        actual = [_sample_rows(x) for x in leaves if getattr(x, "dtype", None) != "int32"]
        expected = expected or actual
        for a, b in zip(actual, expected, strict=True):
            if not np.linalg.norm(a - b) <= contender.tolerance * np.linalg.norm(b):
                error = np.linalg.norm(a - b) / np.linalg.norm(b)
                yield f"FAILED: {name} differs by {error:.2g} in relative norm"


def _sample_rows(x: Any) -> np.ndarray:
    """The leading rows of a JAX, NumPy or PyTorch result."""
    x = x[:16] if np.ndim(x) > 1 else x
    return np.ravel(x.detach().float().cpu() if hasattr(x, "detach") else x).astype(np.float64)
