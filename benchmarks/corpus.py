"""The overhead of `evaluate` and `score`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import jppl
from benchmarks.timing import Contender, Result, race


def _free_model(_: None, tokens: Array, **packing: Array) -> Array:
    return jnp.zeros((*tokens.shape, 4))


def _evaluate(documents: np.ndarray, **options: Any) -> float:
    return jppl.evaluate(_free_model, None, documents, bos_id=0, **options).total_nll


def _score(documents: np.ndarray, **options: Any) -> float:
    scored = jppl.score(_free_model, None, documents, bos_id=0, **options)
    return sum(document.total_nll for document in scored)


def overhead(size: str) -> Iterator[Result]:
    """With a model that costs nothing. Each second case is ten times the first."""
    for job, count, length, window, pack in [
        (_evaluate, 1, 10**6, 1024, False),
        (_evaluate, 1, 10**6, 128, False),
        (_evaluate, 10**4, 20, 1024, False),
        (_score, 10**5, 20, 1024, False),
        (_score, 10**5, 20, 1024, True),
    ]:
        for factor in (0.01,) if size == "small" else (1, 10):
            shape = (1, int(length * factor)) if count == 1 else (int(count * factor), length)
            documents = np.random.default_rng(0).integers(1, 4, shape, np.uint16)
            run = functools.partial(job, documents, window=window, pack=pack)
            result = race("", {"jppl": Contender(run)}, rounds=3)
            rate = documents.size / result.seconds["jppl"] / 1e6
            yield result._replace(
                case=f"{job.__name__[1:]}, {shape[0]:,} x {shape[1]:,} tokens, window {window}"
                f"{', packed' * pack}: {rate:.1f} million a second"
            )
