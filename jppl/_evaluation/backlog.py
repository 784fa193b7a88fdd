"""Reassembles a stream of per-token values into `ScoredDocument`s."""

from collections.abc import Generator, Iterable
from typing import Any

import jax
import numpy as np

from jppl._evaluation.chunks import WindowChunk
from jppl._reports.documents import CheckedDocument
from jppl._reports.protocol import Protocol
from jppl._reports.scored import ScoredDocument


def iter_scored_documents(
    results: Iterable[tuple[WindowChunk, Any, Any]], protocol: Protocol
) -> Generator[ScoredDocument]:
    """Yield each document once all of its values have arrived."""
    pending: list[CheckedDocument] = []
    buffered = []  # By chunk, the arrays of values that are not yet yielded.
    for chunk, (nll,), (correct, stats) in results:
        leaves, structure = jax.tree.flatten(stats)
        pending += chunk.documents
        buffered.append([nll, correct == 0, *leaves])
        counts = np.array([document[-1].tokens for document in pending], int)
        counts = counts[np.cumsum(counts) <= sum(len(arrays[0]) for arrays in buffered)]
        if not len(counts):
            continue
        ready, pending = pending[: len(counts)], pending[len(counts) :]
        owners = np.repeat(np.arange(len(counts)), counts)
        arrays = [np.concatenate(by_chunk) for by_chunk in zip(*buffered, strict=True)]
        buffered, stop = [[x[len(owners) :] for x in arrays]], 0
        nll, is_miss, *leaves = (x[: len(owners)] for x in arrays)
        totals = np.bincount(owners, nll, len(ready)).astype(float).tolist()
        greedy = (np.bincount(owners[is_miss], minlength=len(ready)) == 0).tolist()
        ones = np.ones(counts.max() + 1, bool)
        for (id, tokens, mask, record), total, is_greedy in zip(ready, totals, greedy, strict=True):
            start, stop = stop, stop + record.tokens
            scored = ones[: len(tokens)].copy() if mask is None else mask
            if record.skipped:
                scored[0] = False
            if leaves:
                stats = jax.tree.unflatten(
                    structure, [_scatter(x[start:stop], scored) for x in leaves]
                )
            token_nll = _scatter(nll[start:stop], scored)
            yield ScoredDocument(
                id, tokens, token_nll, scored, total, is_greedy, stats, protocol, record
            )


def _scatter(values: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """A new array with `values` where `scored`, and elsewhere 0, or -1 for ids."""
    if len(values) == len(scored):
        return values.copy()
    result = np.full((len(scored), *values.shape[1:]), -(values.dtype.kind == "i"), values.dtype)
    result[scored] = values
    return result
