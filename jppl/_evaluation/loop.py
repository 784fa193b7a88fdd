"""The loop that runs models over a corpus, for `evaluate`, `score` and `divergence`."""

import dataclasses
import itertools
import operator
import sys
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jppl._evaluation import batching, metric_fns
from jppl._evaluation.batching import UNSCORED, Batcher, Shape
from jppl._evaluation.causality import CausalityChecker
from jppl._evaluation.chunks import WindowChunk, iter_chunks
from jppl._evaluation.corpus import Corpus, read_corpus
from jppl._evaluation.hosts import Hosts
from jppl._evaluation.runner import Model, Runner
from jppl._reports.protocol import Protocol


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `evaluate`, in order."""

    window: int
    bos_id: int | None
    stride: int | None
    repeat_bos: bool
    batch_size: int
    pack: bool
    widths: Iterable[int] | None
    mesh: Mesh | None
    progress: bool | None
    check_causal: bool


class _Dispatched(NamedTuple):
    chunk: WindowChunk
    shapes: list[Shape]
    indices: np.ndarray  # Of the scored tokens, in the flattened and concatenated batches.
    results: Iterator[Any]
    is_last: bool  # On every host.


class Loop:
    """Validates the options when it is created, and does the rest as `run` is iterated."""

    def __init__(
        self, models: Mapping[str, Model], metric_fn: Any, options: Options, stats: Any = None
    ) -> None:
        self.hosts = hosts = Hosts(options.mesh, [params for _, params in models.values()])
        self.options, self.stats = options, stats
        with hosts.propagate_errors():
            self.protocol = protocol = Protocol.create(
                options.window, options.stride, options.bos_id, options.repeat_bos
            )
            self.batcher = batcher = Batcher(
                hosts, protocol.window, options.batch_size, options.pack, options.widths
            )
            self.runner = Runner(models, metric_fn, batcher)
        self.checker = CausalityChecker(self.runner, batcher)
        local = (
            f"{protocol}, batch size {batcher.batch_size}, widths {batcher.widths}, "
            f"pack={batcher.pack}, check_causal={bool(options.check_causal)}"
        )
        if others := set(hosts.all_gather(local)) - {local}:
            raise ValueError(f"The processes' options differ: ({local}) and ({others.pop()}).")

    def run(self, corpus: Corpus, is_summed: bool) -> Generator[tuple[WindowChunk, Any, Any]]:
        """Yield each chunk, its NLLs by model and its other values, each by scored token.

        Close the generator if it is not exhausted, so that no other host waits for this one.

        Args:
            is_summed: Whether the hosts' results are summed. If not, the documents' arrays are
                copied, since they are returned.
        """
        from tqdm.auto import tqdm  # It is slow to import.

        is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        progress = self.options.progress
        progress = is_interactive and not jax.process_index() if progress is None else progress
        bar = tqdm(unit="token", unit_scale=True, disable=not progress, leave=False)
        with self.hosts.propagate_errors(), bar:
            expected_count, document_count, token_count = operator.length_hint(corpus), 0, 0
            documents = read_corpus(corpus, self.protocol.bos_id, copy=not is_summed)
            chunks = iter_chunks(documents, self.protocol, self.batcher)
            chunk = next(chunks)
            for index in itertools.count():
                chunk.concatenate()
                if index == 0 and is_summed:
                    self._check_distinct_shares(chunk)
                if progress and expected_count and chunk.documents:
                    document_count += len(chunk.documents)
                    token_count += sum(record.tokens for record in chunk.records)
                    bar.total = token_count * max(expected_count, document_count) // document_count
                    bar.refresh()
                dispatched = self._dispatch(chunk)
                try:
                    chunk = next(chunks)  # This overlaps with the devices' work.
                except Exception:
                    yield self._collect(dispatched, bar)
                    raise
                yield self._collect(dispatched, bar)
                if dispatched.is_last:
                    return

    def _check_distinct_shares(self, first: WindowChunk) -> None:
        """Summing the hosts' reports would also fail, but only after the whole corpus has run."""
        checksum = zlib.crc32(first.targets.data, zlib.crc32(first.scored.data))
        local = [checksum] if first.scored.any() and not first.is_last else []
        checksums = list(itertools.chain(*self.hosts.all_gather(local)))
        if len(set(checksums)) < len(checksums):
            raise ValueError(
                "Two processes begin with the same documents, and would count documents twice. "
                "Give each its own, such as `documents[jax.process_index()::jax.process_count()]`."
            )

    def _dispatch(self, chunk: WindowChunk) -> _Dispatched:
        shapes, locations = self.batcher.plan(chunk.lengths, chunk.is_last, self.runner.programs)
        by_host = self.hosts.all_gather([shapes, len(chunk.targets), chunk.is_last])
        plans, sizes, is_last = zip(*by_host, strict=True)
        # Every host must make the same calls, so each batch takes the widest shape that any needs.
        shapes = [(n, w) for n, w in map(max, itertools.zip_longest(*plans, fillvalue=[0, 0]))]
        if not shapes:
            return _Dispatched(chunk, [], np.zeros(0, int), iter(()), all(is_last))
        self.runner.compile(shapes)
        vocab_size, bos_id = self.runner.vocab_size, self.protocol.bos_id
        if (bos_id or 0) >= vocab_size:
            raise ValueError(f"`bos_id` is {bos_id}, outside the vocabulary of {vocab_size:,}.")
        chunk.check_ids(vocab_size)
        metric_fns.check_stat_ids(self.stats, vocab_size)
        if self.options.check_causal:
            self.checker.check(shapes, is_padded=min(sizes) < sum(n * w for n, w in shapes))
        rows, columns, segments = locations
        starts = batching.get_row_offsets(shapes)[rows] + columns
        indices = chunk.broadcast(starts) + chunk.positions
        fields = [chunk.inputs, np.where(chunk.scored, chunk.targets, UNSCORED)]
        if self.batcher.pack:
            fields += [chunk.positions, chunk.broadcast(segments)]
        results = self.runner.dispatch(batching.fill_batches(shapes, indices, fields))
        return _Dispatched(chunk, shapes, indices[chunk.scored], results, all(is_last))

    def _collect(self, dispatched: _Dispatched, bar: Any) -> tuple[WindowChunk, Any, Any]:
        (chunk, shapes, indices, results, _), batches = dispatched, []
        if not shapes:
            shape = self.batcher.batch_size, self.batcher.widths[0]
            nll, values = self.runner.make_empty_result(shape)
            return chunk, nll, values
        for index, result in enumerate(results):
            batches.append(result)
            bar.update((len(indices) + index) // len(shapes))
        nll, values = jax.tree.map(
            lambda *xs: np.concatenate([x.reshape(-1, *x.shape[2:]) for x in xs])[indices], *batches
        )
        if (is_nan := np.isnan(nll).any(0)).any():
            token = chunk.describe_token(np.flatnonzero(chunk.scored).item(is_nan.argmax()))
            ends = np.cumsum(np.prod(shapes, 1))
            _, width = shapes[np.searchsorted(ends, indices[is_nan.argmax()], "right")]
            raise ValueError(
                f"At {token}, {self.runner.nan_cause}. The model returned NaN at width {width}."
            )
        return chunk, nll, values
