"""Rejects a model whose NLL for a token depends on more than that token's context.

The probes run random ids through shapes that the corpus needs anyway, so that they rarely add a
compilation. Every host draws the same ids, and all of them raise if any one's probe fails.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jppl._evaluation.batching import INPUTS, POSITIONS, SEGMENTS, UNSCORED, Batcher, Shape
from jppl._evaluation.runner import Runner
from jppl._evaluation.upcast import upcast_function

# When only other ids change, this bounds the change in each NLL: a model that routes tokens may
# sum in another order. A new shape or location changes all rounding, and a few NLLs may change a
# lot, so then it bounds the mean change relative to the mean NLL.
_TOLERANCE, _LOW_PRECISION_TOLERANCE = 1e-4, 0.03
_SCORED_RUN = 16  # The positions that are scored at each point of interest.
_FIRST_SEGMENT_LENGTH = 13  # Of a packed row's two documents.

_DISABLE_DROPOUT = "Disable dropout, with `model.eval()` in NNX or `deterministic=True` in Linen."
_DROPOUT = "has dropout enabled: drawing other random numbers", _DISABLE_DROPOUT
_ROW_INDEX = (
    "gives identical rows different NLLs: moving a row",
    f"{_DISABLE_DROPOUT} Remove any limit on expert capacity.",
)
_FUTURE = (
    "sees future tokens: changing later inputs",
    "Give its attention a causal mask. For an encoder-decoder, a masked model or a diffusion "
    "model, use `Report.from_documents`, as in the recipes of docs/other-models.md.",
)
_OTHER_ROWS = (
    "depends on the other rows of its batch: changing them",
    "Remove any limit on expert capacity and any batch statistics, or pass `batch_size=1`.",
)
_PADDING = (
    "depends on its padding: a row of another length",
    "Scale it by `window` and not by its input's length, as dynamic RoPE and expert capacity do. "
    "Or pass `widths=(window,)` for one length, or `widths=range(1, window + 1), batch_size=1` for "
    "no padding, at one compilation for each length.",
)
_OTHER_DOCUMENTS = (
    "lets one packed document see another: changing the first",
    "Let a token attend only to those with its own `segment_ids`, or pass `pack=False`.",
)
_POSITIONS = (
    "ignores its `positions`: moving a packed document along its row",
    "Use `positions` in place of the column index, or pass `pack=False`.",
)


class _Perturbation(NamedTuple):
    message: tuple[str, str]  # The cause and the fix.
    changed: slice  # The inputs that are replaced.
    invariant: slice  # The NLLs that must not change.
    rotation: int = 0


class _ProbeError(Exception):
    pass


class CausalityChecker:
    """Probes only a shape that is wider than any before, or the first with several rows."""

    def __init__(self, runner: Runner, batcher: Batcher) -> None:
        self.runner, self.batcher = runner, batcher
        self.widest: Shape = (0, 0)
        self.max_row_count = self.padding_checked_width = 0
        self.baselines: dict[tuple[Runner, Shape], np.ndarray] = {}

    def check(self, shapes: list[Shape], is_padded: bool) -> None:
        if self.runner.vocab_size < 2:
            return
        widest = max(shapes, key=lambda shape: shape[::-1])
        if widest[1] > self.widest[1]:
            self._run_probe(self._probe_rows, widest)
            self.widest, self.max_row_count = widest, max(self.max_row_count, widest[0])
        max_rows_shape = max(shapes, key=lambda shape: (shape[0], -shape[1]))
        if max_rows_shape[0] > 1 >= self.max_row_count:
            self._run_probe(self._probe_rows, max_rows_shape)
            self.max_row_count = max_rows_shape[0]
        has_one_shape = self.batcher.pack and len(self.batcher.widths) == 1
        if is_padded and not has_one_shape and self.padding_checked_width < self.widest[1]:
            self._run_probe(self._probe_padding, self.widest)
            self.padding_checked_width = self.widest[1]

    def _run_probe(self, probe: Callable[[Runner, Shape], None], shape: Shape) -> None:
        self.is_low_precision = self.runner.programs[shape].is_low_precision
        try:
            probe(self.runner, shape)
        except _ProbeError as error:
            if self.is_low_precision:
                # Rounding error shrinks in float32, and a real dependence does not. If the model
                # cannot run in float32, as with a custom kernel, the failure stands.
                with contextlib.suppress(Exception):
                    return probe(self.runner.transform(upcast_function), shape)
            raise ValueError(f"{error} `check_causal=False` skips these checks.") from None

    def _probe_rows(self, runner: Runner, shape: Shape) -> None:
        """Each row has its own perturbation, so one batch usually holds them all."""
        original, perturbations = self._make_batch(shape), self._list_perturbations(shape)
        before = self.baselines[runner, shape] = _compute_nll(runner, original)
        samples_bernoulli = runner.programs[shape].samples_bernoulli
        if samples_bernoulli:
            # This flag changes every threefry key's random bits, wherever the key is stored.
            with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
                after = _compute_nll(runner.transform(lambda apply: apply), original)
            self._compare(before, after, _DROPOUT)
        self._compare(before[:, 0], before[:, -1], _DROPOUT if samples_bernoulli else _ROW_INDEX)
        for start in range(0, len(perturbations), shape[0]):
            batch, group = original.copy(), list(enumerate(perturbations[start : start + shape[0]]))
            for row, (_, changed, _, rotation) in group:
                # Changed ids become 0, like padding: one repeated id fills an expert's capacity.
                batch[row, INPUTS, changed] = batch[row, INPUTS, changed] == 0
                if rotation:
                    batch[row] = np.roll(batch[row], -rotation, -1)
                    batch[row, SEGMENTS] = 3 - batch[row, SEGMENTS]
            after = _compute_nll(runner, batch)
            for row, (message, _, invariant, rotation) in group:
                try:
                    unrotated = np.roll(after[:, row], rotation, -1)
                    self._compare(before[:, row], unrotated, message, invariant)
                except _ProbeError:
                    batch[row] = original[row]  # If it still differs, the other rows are the cause.
                    self._compare(before[:, row], _compute_nll(runner, batch)[:, row], _OTHER_ROWS)
                    raise

    def _probe_padding(self, runner: Runner, wide: Shape) -> None:
        """Run prefixes of the same rows in a narrower shape."""
        row_count, width = min(self.runner.programs, key=lambda shape: shape[::-1])
        if width == wide[1] and self.batcher.has_fixed_shapes:
            width = self.batcher.widths[0]
        elif width == wide[1]:
            row_count, width = runner.hosts.round_up_rows(1), min(width // 2, _SCORED_RUN)
        if 0 < width < wide[1]:
            batch, count = self._make_batch(wide), min(row_count, wide[0])
            before = self.baselines.get((runner, wide))
            before = _compute_nll(runner, batch) if before is None else before
            after = _compute_nll(runner, batch[np.arange(row_count) % wide[0], :, :width])
            self._compare(before[:, :count], after[:, :count], _PADDING, slice(width))

    def _list_perturbations(self, shape: Shape) -> list[_Perturbation]:
        row_count, width = shape
        # A leak of one step shows only at the boundary, so there are several, odd and even.
        boundaries = [1, width - 1, width // 2, max(width - 2, 1)] * (width > 1)
        result = [_Perturbation(_FUTURE, slice(i, None), slice(i)) for i in boundaries]
        if self.batcher.pack and (first := min(_FIRST_SEGMENT_LENGTH, width // 2)):
            result.append(_Perturbation(_OTHER_DOCUMENTS, slice(first), slice(first, width)))
            result.append(_Perturbation(_POSITIONS, slice(0), slice(width), first))
        # The spare rows are replaced entirely. They come first, as experts fill in that order.
        filler = _Perturbation(_OTHER_ROWS, slice(None), slice(0))
        return [filler] * (-len(result) % row_count) + result

    def _make_batch(self, shape: Shape) -> np.ndarray:
        row_count, width = shape
        ids = np.random.default_rng(0).integers(0, self.runner.vocab_size, (row_count, width + 1))
        ids[-1] = ids[0]  # Identical rows must get identical NLLs.
        columns, first = np.arange(width), min(_FIRST_SEGMENT_LENGTH, width // 2)
        # A `Head` skips what is not scored, which can be half of a small model's work.
        scored = (columns < first + _SCORED_RUN) | (columns % _SCORED_RUN == 0)
        for perturbation in self._list_perturbations(shape):
            scored[: perturbation.invariant.stop][-_SCORED_RUN // 4 :] = True
        targets, is_second = np.where(scored, ids[:, 1:], UNSCORED), columns >= first
        fields = ids[:, :-1], targets, columns - first * is_second, 1 + is_second
        batch = np.stack(np.broadcast_arrays(*fields), 1).astype(np.int32)
        return batch if self.batcher.pack else batch[:, :POSITIONS].copy()

    def _compare(
        self,
        before: np.ndarray,
        after: np.ndarray,
        message: tuple[str, str],
        where: slice = np.s_[:],
    ) -> None:
        """Raise on every host if, on any, an NLL changed by more than rounding explains."""
        uses_mean, errors = message in (_PADDING, _POSITIONS, _ROW_INDEX), []
        # An accelerator multiplies float32 matrices in lower precision by default.
        is_coarse = self.is_low_precision or (uses_mean and jax.default_backend() != "cpu")
        tolerance = _LOW_PRECISION_TOLERANCE if is_coarse else _TOLERANCE
        for name, old, new in zip(
            self.runner.names, before[..., where], after[..., where], strict=True
        ):
            delta = abs(np.subtract(old, new, out=np.zeros_like(old), where=old != new))
            delta, size = np.where(np.isnan(delta), 0, delta), np.where(np.isfinite(old), old, 0)
            if (np.isnan(old) != np.isnan(new)).any():
                errors.append(
                    f"The {name} returned NaN at width {before.shape[-1]}, for random ids. Is "
                    "`window` longer than its context length, or than its table of positions?"
                )
            elif (
                delta.sum() > tolerance * max(size.sum(), np.count_nonzero(size), 1)
                if uses_mean
                else (delta > tolerance + 1e-5 * size).any()
            ):
                index = np.unravel_index(delta.argmax(), delta.shape)
                errors.append(
                    f"The {name} {message[0]} moved the NLL at position "
                    f"{index[-1] + (where.start or 0)} from {old[index]:.6g} to {new[index]:.6g}. "
                    f"{message[1]}"
                )
        for host_errors in filter(None, self.runner.hosts.all_gather(errors)):
            raise _ProbeError(host_errors[0])


def _compute_nll(runner: Runner, batch: np.ndarray) -> np.ndarray:
    """By model, row and position."""
    ((nll, _),) = runner.dispatch([batch])
    return np.array(nll, np.float64)
