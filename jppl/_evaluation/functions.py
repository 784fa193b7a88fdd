"""`evaluate`, `score` and `divergence`."""

import contextlib
import functools
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jppl._evaluation import metric_fns
from jppl._evaluation.backlog import iter_scored_documents
from jppl._evaluation.corpus import Corpus
from jppl._evaluation.loop import Loop, Options
from jppl._evaluation.runner import Apply, Model
from jppl._reports.accumulator import Accumulator
from jppl._reports.divergence import Divergence
from jppl._reports.documents import Group
from jppl._reports.histogram import Histogram, add_by_key
from jppl._reports.report import Report
from jppl._reports.scored import ScoredDocument
from jppl.stats import Correct


def evaluate(
    apply: Apply,
    params: object,
    documents: Corpus,
    *,
    stats: Any = None,
    window: int,
    bos_id: int | None,
    stride: int | None = None,
    repeat_bos: bool = True,
    batch_size: int = 8,
    pack: bool = False,
    widths: Iterable[int] | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    check_causal: bool = True,
) -> Report:
    """Score every token of a corpus exactly once, with a causal decoder.

    Args:
        apply: `apply(params, tokens)` maps `(B, T)` ids to logits or any `Prediction`. `T` is at
            most `window`, and rows are padded on the right.
        params: Whatever `apply` takes. It is traced on each call, so it may close over weights.
        documents: Read once, lazily: 1-D integer arrays or `Document`s, with no BOS or padding.
        stats: A scalar statistic of `jppl.stats`, or a tuple or dict of them. Their means are
            returned in `.stats`, for the report and each group.
        window: The most inputs that the model reads at once, up to 2**24.
        bos_id: Put before each document. With None, a document's first token is context only.
        stride: The most new tokens that a later window scores. A smaller one gives more context,
            for more work. By default the largest possible: `window`, less 1 for a repeated BOS.
        repeat_bos: Whether a later window's first input is replaced by the BOS.
        batch_size: The most rows in one call on each host, rounded up to its device count.
        pack: Whether to put several windows in a row. Each call is then `apply(params, tokens,
            positions=..., segment_ids=...)`, by default at width `window`. Segment 0 is padding.
        widths: The only row lengths that `apply` may be given, each at the full batch size.
        mesh: Batches are sharded over it. If it spans processes, each passes its own share of
            the documents, and each gets the report of all.
        progress: Whether to show a bar; by default, on a terminal or in a notebook.
        check_causal: Whether to reject a model that depends on future tokens, on padding, on
            dropout, on other rows or on other packed documents.

    >>> uniform = lambda params, tokens: jnp.zeros((*tokens.shape, 50))
    >>> report = jppl.evaluate(uniform, None, [[1, 2, 3], [4, 5]], window=8, bos_id=0)
    >>> report.tokens, round(report.perplexity, 3)
    (5, 50.0)
    """
    options = Options(
        window, bos_id, stride, repeat_bos, batch_size, pack, widths, mesh, progress, check_causal
    )
    metric_fn = functools.partial(metric_fns.compute_scalar_stats, stats)
    loop = Loop({"model": (apply, params)}, metric_fn, options)
    accumulator = Accumulator(loop.protocol)
    with contextlib.closing(loop.run(documents, is_summed=True)) as results:
        for chunk, (nll,), values in results:
            accumulator.add(chunk.records, chunk.positions[chunk.scored], nll, values)
    report = loop.hosts.all_reduce(Report(*accumulator.finalize()))
    report._check_not_empty()
    return report


def score(
    apply: Apply,
    params: object,
    documents: Corpus,
    *,
    stats: Any = None,
    window: int,
    bos_id: int | None,
    stride: int | None = None,
    repeat_bos: bool = True,
    batch_size: int = 8,
    pack: bool = False,
    widths: Iterable[int] | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    check_causal: bool = True,
) -> Generator[ScoredDocument]:
    """Yield a `ScoredDocument` for each document, in order, holding a bounded number of them.

    The options are those of `evaluate`. On a mesh that spans processes, each gets the results of
    its own documents.

    Args:
        stats: A statistic of `jppl.stats`, or a tuple or dict of them, to compute in the same pass.
            Its arrays have no token axes: `LogProbs([3, 5])` applies those ids to every token.

    >>> uniform = lambda params, tokens: jnp.zeros((*tokens.shape, 50))
    >>> answer = jppl.Document([7, 8, 9], id="q1", target_mask=[False, False, True])
    >>> next(jppl.score(uniform, None, [answer], window=8, bos_id=0))
    ScoredDocument(id='q1', 1 of 3 tokens scored, total_nll=3.91202)
    """
    options = Options(
        window, bos_id, stride, repeat_bos, batch_size, pack, widths, mesh, progress, check_causal
    )
    metric_fn = functools.partial(metric_fns.compute_stats, (Correct(), stats))
    loop = Loop({"model": (apply, params)}, metric_fn, options, stats)

    def iter_results() -> Generator[ScoredDocument]:
        with contextlib.closing(loop.run(documents, is_summed=False)) as results:
            yield from iter_scored_documents(results, loop.protocol)

    return iter_results()


def divergence(
    reference: Model,
    model: Model,
    documents: Corpus,
    *,
    window: int,
    bos_id: int | None,
    stride: int | None = None,
    repeat_bos: bool = True,
    batch_size: int = 8,
    pack: bool = False,
    widths: Iterable[int] | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    check_causal: bool = True,
) -> Divergence:
    """Run two models of one vocabulary side by side, such as a model and its quantised copy.

    Each is an `(apply, params)` pair, and the options are those of `evaluate`.

    >>> apply = lambda bias, tokens: jnp.broadcast_to(jnp.array([bias, 0.0]), (*tokens.shape, 2))
    >>> result = jppl.divergence((apply, 1.0), (apply, 2.0), [[1, 0, 0]], window=8, bos_id=None)
    >>> round(result.mean_kl, 4), result.top1_agreement
    (0.0826, 1.0)
    """
    options = Options(
        window, bos_id, stride, repeat_bos, batch_size, pack, widths, mesh, progress, check_causal
    )
    models = {"reference": reference, "model": model}
    for name, pair in models.items():
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and callable(pair[0])):
            raise ValueError(f"`{name}` is a {type(pair).__name__}; expected `(apply, params)`.")
    loop = Loop(models, metric_fns.compute_kl_and_agreement, options)
    accumulators = [Accumulator(loop.protocol) for _ in range(3)]
    histograms: dict[Group, Histogram] = {}
    with contextlib.closing(loop.run(documents, is_summed=True)) as results:
        for chunk, nll, (kl, agrees) in results:
            kl = np.maximum(kl, 0)  # Rounding can make it slightly negative.
            for accumulator, values in zip(accumulators, [*nll, kl], strict=True):
                accumulator.add(chunk.records, chunk.positions[chunk.scored], values)
            for group, indices in chunk.index_scored_by_group():
                add_by_key(
                    histograms, [(group, Histogram.from_values(kl[indices], agrees[indices]))]
                )
    first, second, kl = (Report(*accumulator.finalize()) for accumulator in accumulators)
    total = loop.hosts.all_reduce(Divergence(first, second, kl, histograms))
    total.model._check_not_empty()
    return total
