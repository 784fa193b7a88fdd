"""The CPU time of tracing, lowering and compiling, beside the plain formula's."""

import statistics
import time
from collections.abc import Iterator

import jax
import numpy as np

import jppl
from benchmarks.cases import Case, Program
from benchmarks.problems import Problem
from benchmarks.timing import Result


def measure_compilation(size: str, seed: int = 0) -> Iterator[Result]:
    """Medians over random shapes, with JAX's caches cleared before each."""
    rng = np.random.default_rng(seed)
    for kind in ("logits", "head"):
        for job in ("forward", "train"):
            samples: dict[str, list[float]] = {"jppl": [], "plain": []}
            for _ in range(1 if size == "small" else 7):
                tokens = int(rng.integers(2, 9)), int(rng.integers(200, 2100))
                vocab, hidden_size = int(rng.integers(30000, 160000)), 64 * int(rng.integers(8, 40))
                case = Case(Problem(kind, tokens, vocab, hidden_size=hidden_size), job)
                samples["jppl"].append(_time_compilation(case, case.jppl_fn(jppl)))
                samples["plain"].append(_time_compilation(case, case.plain()))
            seconds = {name: statistics.median(each) for name, each in samples.items()}
            yield Result(f"compiling {kind}, {job}", seconds, dict.fromkeys(seconds))


def _time_compilation(case: Case, program: Program) -> float:
    shapes = jax.eval_shape(case.inputs)
    jax.clear_caches()
    start = time.process_time()
    jax.jit(program).lower(shapes).compile()
    return time.process_time() - start
