"""Any statistics of each token, from one pass over the logits."""

import functools
from typing import Any

import jax
from jax import Array

from jppl import _sharding, _validation
from jppl._backends.interface import Inputs
from jppl._engine.call import collect_inputs, prepare_call
from jppl._engine.derivatives import compute_statistics
from jppl._engine.masking import IGNORE_INDEX
from jppl._engine.tracing import trace_customs
from jppl._predictions import LogitsLike
from jppl._stats.correct import Correct
from jppl._stats.entropy import Entropy
from jppl._stats.kl import KL
from jppl._stats.nll import NLL
from jppl._stats.statistic import Statistics
from jppl._validation import ArrayInput


def token_stats(
    logits: LogitsLike,
    targets: ArrayInput | None,
    mask: ArrayInput | None = None,
    *,
    stats: Statistics,
    ignore_index: int | None = IGNORE_INDEX,
) -> Any:
    """The value of each statistic for each token, in the structure of `stats`.

    Args:
        logits: An array `(..., V)`, or any `Prediction`: `Logits`, `Head` or `Probs`.
        targets: `(...)` integer ids, or None if no statistic needs them. They are not shifted;
            see `next_token_targets`.
        mask: `(...)`, boolean or 0/1. A position is scored where it is 1.
        stats: A statistic from `jppl.stats`, or any tuple or dict of them.
        ignore_index: A target that is not scored, or None for no such id.

    Returns:
        Arrays of float32 or float64 that start with the token axes. They are exactly 0 where a
        token is not scored, and NaN where it is invalid. Ids are -1 at both.

    >>> from jppl.stats import NLL, Entropy
    >>> nll, entropy = jppl.token_stats([[0, 0], [0, 3]], [0, 1], stats=(NLL(), Entropy()))
    >>> print(nll.round(4), entropy.round(4))
    [0.6931 0.0486] [0.6931 0.1909]
    """
    inputs, structure = collect_inputs(logits, targets, mask, stats)
    ignore_index = _validation.check_integer("ignore_index", ignore_index, optional=True)
    return structure.unflatten(compute_values(trace_customs(inputs), ignore_index))


@functools.partial(jax.jit, static_argnames="ignore_index")
def compute_values(inputs: Inputs, ignore_index: int | None) -> list[Any]:
    with _sharding.use_mesh_of(inputs):
        return list(compute_statistics(*prepare_call(inputs, ignore_index))[0].values())


def token_nll(
    logits: LogitsLike,
    targets: ArrayInput,
    mask: ArrayInput | None = None,
    *,
    ignore_index: int | None = IGNORE_INDEX,
) -> Array:
    """Each token's negative log-likelihood, `-log p(target)`, in nats.

    The arguments and the result are as for `token_stats`.

    >>> print(jppl.token_nll([[2, 1, 0], [0, 0, 3]], [0, 2]).round(4))
    [0.4076 0.0949]
    """
    return token_stats(logits, targets, mask, stats=NLL(), ignore_index=ignore_index)


def token_entropy(logits: LogitsLike, mask: ArrayInput | None = None) -> Array:
    """The entropy of each token's predicted distribution, in nats; 0 where masked.

    >>> print(jppl.token_entropy(jnp.zeros((1, 4))).round(4))
    [1.3863]
    """
    return token_stats(logits, None, mask, stats=Entropy())


def token_correct(
    logits: LogitsLike,
    targets: ArrayInput,
    mask: ArrayInput | None = None,
    *,
    ignore_index: int | None = IGNORE_INDEX,
) -> Array:
    """1.0 where the target is the most likely token, else 0.0; a tie goes to the lowest id.

    It is a float so that it can be NaN where `token_nll` is.

    >>> print(jppl.token_correct([[2, 1, 0], [0, 0, 3]], [0, 1]))
    [1. 0.]
    """
    return token_stats(logits, targets, mask, stats=Correct(), ignore_index=ignore_index)


def token_kl(reference: LogitsLike, logits: LogitsLike, mask: ArrayInput | None = None) -> Array:
    """`KL(reference || logits)` for each token, in nats; 0 where masked.

    The two may be different kinds of `Prediction`, over the same vocabulary.

    >>> print(jppl.token_kl(jppl.Probs([[1.0, 0.0]]), [[0.0, 0.0]]).round(4))
    [0.6931]
    """
    return token_stats(logits, None, mask, stats=KL(reference))
