"""Perplexity as Python numbers, in float64, with an error wherever `jppl.*` would give NaN.

For notebooks, tests and teaching. These functions wait for their result and do not work in `jit`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jppl import _validation
from jppl._backends.interface import Inputs
from jppl._engine.call import collect_inputs, prepare_call
from jppl._engine.derivatives import compute_statistics
from jppl._engine.masking import IGNORE_INDEX
from jppl._predictions import LogitsLike
from jppl._predictions.prediction import validate_prediction
from jppl._stats.nll import NLL
from jppl._validation import ArrayInput
from jppl._validation.error_codes import ERROR_MESSAGES, ErrorCode, sums_to_one

__all__ = ["perplexity", "perplexity_from_probs"]


def perplexity(
    logits: LogitsLike,
    targets: ArrayInput,
    mask: ArrayInput | None = None,
    *,
    ignore_index: int | None = IGNORE_INDEX,
) -> dict[str, Any]:
    """As `jppl.perplexity`, with `token_nll` a NumPy array and the others Python floats.

    Raises:
        ValueError: If a scored token is invalid, with its position, or if none is scored.

    >>> round(jppl.eager.perplexity([[2, 1, 0], [0, 0, 3]], [0, 2])["perplexity"], 5)
    1.28565
    """
    inputs = jax.device_get(collect_inputs(logits, targets, mask, NLL())[0])
    ignore_index = _validation.check_integer("ignore_index", ignore_index, optional=True)
    if np.size(inputs.targets) == 0:
        raise ValueError(_EMPTY_MESSAGE)
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        nll, is_scored, error_codes = jax.device_get(_compute_nll(inputs, ignore_index))
    return {"token_nll": nll, **_compute_metrics(nll, is_scored, error_codes)}


def perplexity_from_probs(
    prob_distributions: Sequence[Any] | np.ndarray, actual_tokens: Sequence[int] | np.ndarray
) -> float:
    """The perplexity of tokens, given one row of probabilities each. Rows may differ in length.

    Raises:
        ValueError: If a row or token is invalid, with its position, or if there are none.

    >>> jppl.eager.perplexity_from_probs([[0.5, 0.5], [0.25, 0.25, 0.5]], [0, 2])
    2.0
    """
    if isinstance(prob_distributions, jax.Array):
        prob_distributions = np.asarray(prob_distributions)  # One transfer, not one for each row.
    # NumPy, since ragged rows have no shape to compile for.
    rows = [np.asarray(row, np.float64) for row in prob_distributions]
    tokens = np.asarray(_validation.convert_ids("actual_tokens", actual_tokens))
    fix = "Pass one token id for each row of `prob_distributions`."
    if tokens.shape != (len(rows),):
        raise ValueError(
            f"`actual_tokens` has shape {tokens.shape}; expected ({len(rows)},). {fix}"
        )
    if not rows:
        raise ValueError(_EMPTY_MESSAGE)
    if tokens.dtype.kind not in "iu":
        raise ValueError(f"`actual_tokens` has dtype {tokens.dtype}; expected integers. {fix}")
    if nested := [i for i, row in enumerate(rows) if row.ndim != 1]:
        i = nested[0]
        raise ValueError(f"The row at position {i} has shape {rows[i].shape}; expected a flat row.")
    lengths = np.fromiter(map(len, rows), int)
    # The last 0 gives an empty last row somewhere to start. An empty row holds no target.
    starts, values = np.cumsum(lengths) - lengths, np.concatenate([*rows, [0.0]])
    inside = (tokens >= 0) & (tokens < lengths)
    with np.errstate(all="ignore"):
        minimum, total = (f.reduceat(values, starts) for f in (np.minimum, np.add))
        valid = (minimum >= 0) & sums_to_one(total)
        error_codes = np.select([~inside, ~valid], [ErrorCode.TARGET, ErrorCode.PROBS])
        nll = -np.log(values[starts + tokens * inside])
    return _compute_metrics(nll, np.ones(len(rows), bool), error_codes)["perplexity"]


_EMPTY_MESSAGE = "No token is scored, so there is no perplexity: the input is empty or all masked."


@functools.partial(jax.jit, static_argnums=1)
def _compute_nll(inputs: Inputs, ignore_index: int | None) -> Any:
    validate_prediction(
        inputs.predictions[0]
    )  # Before the cast, which would hide swapped arguments.
    predictions = jax.tree.map(lambda x: x.astype(np.float64), inputs.predictions)
    config, inputs = prepare_call(inputs._replace(predictions=predictions), ignore_index)
    values, error_codes = compute_statistics(config, inputs)
    return values[0], inputs.mask, error_codes


def _compute_metrics(
    nll: np.ndarray, scored: np.ndarray, error_codes: np.ndarray
) -> dict[str, float]:
    if error_codes.any():
        index = tuple(np.argwhere(error_codes)[0].tolist())
        position = index[0] if len(index) == 1 else index
        raise ValueError(
            f"At position {position}, {ERROR_MESSAGES[ErrorCode(error_codes[index])]}."
        )
    if not scored.any():
        raise ValueError(_EMPTY_MESSAGE)
    mean = nll.sum() / scored.sum()
    with np.errstate(over="ignore"):
        return {"mean_nll": float(mean), "perplexity": float(np.exp(mean))}
