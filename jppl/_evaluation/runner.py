"""Compiles the user's models, and runs them on batches."""

import collections
import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jppl._evaluation import metric_fns
from jppl._evaluation.batching import INPUTS, POSITIONS, SEGMENTS, TARGETS, Batcher, Shape
from jppl._evaluation.programs import Program, compile_program

Apply = Callable[..., object]
Model = tuple[Apply, object]

_MAX_QUEUED_CPU_POSITIONS = 2**14


class Runner:
    """One program for each batch shape, which runs every model and then `metric_fn`.

    Args:
        models: Each `(apply, params)`, under its name in error messages.
    """

    vocab_size: int  # This and the next are set by the first trace.
    nan_cause: str

    def __init__(self, models: Mapping[str, Model], metric_fn: Any, batcher: Batcher) -> None:
        self.names, self.hosts, self.pack = list(models), batcher.hosts, batcher.pack
        self.programs: dict[Shape, Program] = {}
        self._metric_fn, self._applies = metric_fn, [apply for apply, _ in models.values()]
        self._leaves, self._structure = jax.tree.flatten([params for _, params in models.values()])
        self._transferred: dict[object, tuple[Any, Array]] = {}
        with self.hosts.set_mesh():
            self._arrays = [self._put_weights(x) for x in self._leaves if _is_array(x)]

    def transform(self, transformation: Callable[[Apply], Apply]) -> "Runner":
        """A copy that compiles its own programs, with each `apply` transformed."""
        other = copy.copy(self)
        other.programs, other._applies = {}, list(map(transformation, self._applies))
        return other

    def compile(self, shapes: Iterable[Shape]) -> None:
        for shape in sorted(set(shapes) - set(self.programs), reverse=True):
            with self.hosts.set_mesh():
                arguments = self._arrays, self._make_blank_batch(shape), self._put_weights
                self.programs[shape] = compile_program(self._step, *arguments)

    def dispatch(self, batches: list[np.ndarray]) -> Iterator[Any]:
        """Start the batches, in the same shapes on every host. Iterating waits for each result."""
        shapes = [(len(batch), batch.shape[2]) for batch in batches]
        self.compile(shapes)
        with self.hosts.set_mesh():
            inputs = list(map(self.hosts.put_rows, batches))
        self.hosts.all_gather(None)  # A failed host reports here, before a program needs it.
        calls = (self.programs[shape].run(x) for shape, x in zip(shapes, inputs, strict=True))
        # A long queue keeps an accelerator busy while the host reads, and lets no host wait on
        # another's reading. On a CPU it would only delay the exit after an interrupt.
        is_unbounded = self.hosts.is_distributed or jax.default_backend() != "cpu"
        queue_size = (
            None if is_unbounded else max(2, _MAX_QUEUED_CPU_POSITIONS // math.prod(shapes[0]))
        )
        queue = collections.deque(itertools.islice(calls, queue_size))

        def iter_results() -> Iterator[Any]:
            while queue:
                yield jax.tree.map(self.hosts.get_local_rows, queue.popleft())
                queue.extend(itertools.islice(calls, 1))

        return iter_results()

    def make_empty_result(self, shape: Shape) -> Any:
        with self.hosts.set_mesh():
            result = jax.eval_shape(self._step, self._arrays, self._make_blank_batch(shape))
        return jax.tree.map(lambda x: np.zeros((0, *x.shape[2:]), x.dtype), result)

    def _make_blank_batch(self, shape: Shape) -> Any:
        return self.hosts.put_rows(np.zeros((shape[0], 4 if self.pack else 2, shape[1]), np.int32))

    def _put_weights(self, x: Any) -> Array:
        """Weights that several shapes or models share are transferred once."""
        # Each trace wraps a NumPy constant in a new object, so its key is its buffer's address.
        x = x if isinstance(x, Array) else np.asarray(x)
        key = id(x) if isinstance(x, Array) else (x.ctypes.data, x.shape, x.strides, x.dtype)
        if key not in self._transferred:
            self._transferred[key] = x, self.hosts.put_weights(x)
        return self._transferred[key][1]

    def _step(self, arrays: list[Array], batch: Array) -> Any:
        batch, traced = self.hosts.shard_rows(batch, self.hosts.batch_axes), iter(arrays)
        leaves = [next(traced) if _is_array(x) else x for x in self._leaves]
        pairs = zip(self._applies, jax.tree.unflatten(self._structure, leaves), strict=True)
        predictions = [self._predict(apply, params, batch) for apply, params in pairs]
        self.vocab_size, self.nan_cause = metric_fns.describe_predictions(predictions)
        result = self._metric_fn(predictions, batch[:, TARGETS])
        return jax.tree.map(lambda x: self.hosts.shard_rows(x, self.hosts.axes), result)

    def _predict(self, apply: Apply, params: object, batch: Array) -> Any:
        tokens = batch[:, INPUTS]
        fields = {"positions": POSITIONS, "segment_ids": SEGMENTS} if self.pack else {}
        try:
            output = apply(params, tokens, **{name: batch[:, i] for name, i in fields.items()})
        except Exception as error:
            error.add_note(
                "With `pack=True`, jppl calls `apply(params, tokens, positions=..., "
                f"segment_ids=...)`, here with three arrays of shape {tokens.shape}."
                if self.pack
                else f"jppl called `apply(params, tokens)` with tokens of shape {tokens.shape}. "
                "It must take any number of rows, of any length up to `window`. For a model of one "
                "shape, pass `widths=(length,)` and its `batch_size`."
            )
            raise
        return metric_fns.check_prediction(output, tokens.shape)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, Array | np.ndarray | np.generic)
