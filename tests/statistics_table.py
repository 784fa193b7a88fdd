"""Every statistic beside its plain formula. Every property test runs each row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_array_equal

import jppl
import oracle
from jppl import stats
from jppl._stats.divergence import Divergence
from jppl._stats.statistic import Access
from jppl._stats.uniform_nll import UniformNLL
from support import LoraHead, assert_close


class Arguments(NamedTuple):
    """What a statistic may ask for. A formula gets `reference` as its final logits."""

    targets: Any
    ids: Any
    number: Any
    reference: Any


class Row(NamedTuple):
    build: Callable  # From `Arguments` to the statistic.
    formula: Callable  # From the final float64 logits and `Arguments` to its value.


def _gather_log_probs(z, ids):
    return jnp.take_along_axis(oracle.log_probs(z, jnp), ids, -1)


def _compute_top_k(z, k):
    ids = jnp.argsort(-z, -1)[..., :k]
    return ids, _gather_log_probs(z, ids)


def _overlap(log_probs, number, other):
    return number * jnp.exp(log_probs + other).sum(-1)


TABLE = {
    "nll": Row(lambda g: stats.NLL(), lambda z, g: oracle.nll(z, g.targets, xp=jnp)),
    "entropy": Row(lambda g: stats.Entropy(), lambda z, g: oracle.entropy(z, xp=jnp)),
    "correct": Row(lambda g: stats.Correct(), lambda z, g: 1.0 * (z.argmax(-1) == g.targets)),
    "log_sum_exp": Row(lambda g: stats.LogSumExp(), lambda z, g: oracle.lse(z, jnp)),
    "max_logit": Row(lambda g: stats.MaxLogit(), lambda z, g: z.max(-1)),
    "top_k": Row(lambda g: stats.TopK(5), lambda z, g: _compute_top_k(z, 5)),
    "log_probs": Row(lambda g: stats.LogProbs(g.ids), lambda z, g: _gather_log_probs(z, g.ids)),
    "smoothing": Row(lambda g: UniformNLL(), lambda z, g: -oracle.log_probs(z, jnp).mean(-1)),
    "kl": Row(lambda g: stats.KL(g.reference), lambda z, g: oracle.kl(g.reference, z, xp=jnp)),
    "reverse_kl": Row(
        lambda g: stats.KL(g.reference, reverse=True, temperature=2.0),
        lambda z, g: oracle.kl(z / 2, g.reference / 2, xp=jnp),
    ),
    "jsd": Row(
        lambda g: stats.JSD(g.reference, beta=0.3, temperature=2.0),
        lambda z, g: oracle.jsd(g.reference / 2, z / 2, 0.3, jnp),
    ),
    "custom": Row(
        lambda g: stats.Custom(_overlap, g.number, g.reference),
        lambda z, g: _overlap(
            oracle.log_probs(z, jnp), g.number, oracle.log_probs(g.reference, jnp)
        ),
    ),
}
_TINY = Arguments(*(np.zeros(shape, int) for shape in [(), (2,), ()]), jppl.Logits(np.zeros(9)))
STATISTIC_TYPES = {name: type(row.build(_TINY)) for name, row in TABLE.items()}


def _select_names(predicate):
    return tuple(name for name, kind in STATISTIC_TYPES.items() if predicate(kind))


def _takes_any_shift(kind):
    return not kind.needs_max


# The largest set of statistics that takes each code path of a back end.
GROUPS = {
    "saved exp": _select_names(
        lambda kind: (
            _takes_any_shift(kind) and (kind.access is Access.SOFTMAX or not kind.differentiable)
        )
    ),
    "any shift": _select_names(_takes_any_shift),
    "tiles": _select_names(lambda kind: kind.access is not Access.FULL_ROW),
    "full rows": tuple(TABLE),
}
KERNEL_NAMES = _select_names(
    lambda kind: (
        kind.access in (Access.SOFTMAX, Access.STREAMING) and not issubclass(kind, Divergence)
    )
)
KERNEL_STATISTICS = {name: TABLE[name].build(_TINY) for name in KERNEL_NAMES}
DIFFERENTIABLE = _select_names(lambda kind: kind.differentiable)


def compute_final_logits(prediction, mask):
    """A prediction's logits by the plain formula, from its fields alone."""
    if isinstance(prediction, jppl.Probs):
        return jnp.log(jnp.where(mask[..., None], prediction.values, 1))
    if isinstance(prediction, jppl.Logits):
        raw = prediction.values
    else:
        kernel = (
            prediction.kernel.T if getattr(prediction, "vocab_first", False) else prediction.kernel
        )
        kernel = (
            kernel + prediction.down @ prediction.up if isinstance(prediction, LoraHead) else kernel
        )
        if getattr(prediction, "kernel_scale", None) is not None:
            kernel = kernel * prediction.kernel_scale[None]
        kernel, bias = (
            None if x is None else x[..., : prediction.vocab_size]
            for x in (kernel, getattr(prediction, "bias", None))
        )
        raw = oracle.head(prediction.hidden, kernel, bias, mask, jnp)
    transform = prediction.scale, prediction.softcap, prediction.vocab_size
    return oracle.logits(raw, mask, *transform, jnp, prediction.temperature)


def _sum_weighted(values, cotangents):
    return sum((values[name] * cotangents[name]).sum() for name in cotangents if name in values)


def compute_with_token_stats(prediction, arguments, mask, cotangents, names):
    requested = {name: TABLE[name].build(arguments) for name in names}
    values = jppl.token_stats(prediction, arguments.targets, mask, stats=requested)
    return jnp.float32(_sum_weighted(values, cotangents)), values


def compute_with_token_loss(prediction, arguments, mask, cotangents, names):
    requested = {name: TABLE[name].build(arguments) for name in names}
    loss, (_, values) = jppl.token_loss(
        prediction,
        arguments.targets,
        mask,
        stats=requested,
        fn=_sum_weighted,
        args=(cotangents,),
        denominator=1,
    )
    return loss, values


def compute_by_formula(prediction, arguments, mask, cotangents, names=tuple(TABLE)):
    z = compute_final_logits(prediction, mask)
    arguments = arguments._replace(
        number=jnp.where(mask, arguments.number, 0),
        reference=compute_final_logits(arguments.reference, mask),
    )

    def masked(x):
        fill_value = 0 if jnp.issubdtype(x.dtype, jnp.floating) else -1
        return jnp.where(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), x, fill_value)

    values = jax.tree.map(masked, {name: TABLE[name].formula(z, arguments) for name in names})
    return _sum_weighted(values, cotangents), values


def differentiate(total, **options):
    """A compiled `(prediction, arguments, mask, cotangents) -> (gradients, values)`."""

    def step(prediction, arguments, *rest):
        def of_floats(prediction, number, reference):
            return total(
                prediction, arguments._replace(number=number, reference=reference), *rest, **options
            )

        return jax.grad(of_floats, (0, 1, 2), has_aux=True)(
            prediction, arguments.number, arguments.reference
        )

    return jax.jit(step)


_exact = differentiate(compute_by_formula)


def call_in_float64(*args):
    """What `differentiate`'s result should give for these arguments, with every statistic."""
    args = jax.tree.map(lambda x: oracle.to_float64(x) if x.dtype == "float32" else x, args)
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        return jax.device_get(_exact(*args))


def draw_cotangents(rng, arguments, mask, names):
    """Random for `names`, 0 for the other statistics, and NaN under the mask."""

    def draw(name):
        shape = arguments.ids.shape if STATISTIC_TYPES[name].access is Access.GATHER else mask.shape
        values = rng.normal(size=shape) * (name in names)
        values[~mask] = np.nan
        return values.astype(np.float32)

    return {name: draw(name) for name in DIFFERENTIABLE}


def assert_values(actual, expected, tolerance=2e-6):
    """Ids, infinities and the zeros under the mask are equal, and other values are close."""
    for name in actual:
        for a, b in zip(*(jax.tree.leaves(x[name]) for x in (actual, expected)), strict=True):
            a, exact = np.asarray(a), ~np.isfinite(b) | (b.dtype.kind == "i")
            assert_array_equal(a[exact], b[exact], name)
            _assert_close_with_name(
                name, np.where(exact, 0, a), np.where(exact, 0, b), tolerance, a.size**0.5
            )


def assert_gradients(actual, expected, predictions, tolerance=2e-5):
    """`predictions` are differentiated. Probabilities vary only within the simplex."""
    for a, b, prediction in zip(jax.device_get(actual), expected, predictions, strict=True):
        if isinstance(prediction, jppl.Probs):
            p = np.nan_to_num(oracle.to_float64(prediction.values))
            a, b = (p * (g.values - (p * g.values).sum(-1, keepdims=True)) for g in (a, b))
        for (path, x), y in zip(jax.tree.leaves_with_path(a), jax.tree.leaves(b), strict=True):
            _assert_close_with_name(
                type(prediction).__name__ + jax.tree_util.keystr(path), x, y, tolerance, 1
            )


def _assert_close_with_name(name, *args):
    try:
        assert_close(*args)
    except AssertionError as error:
        error.add_note(f"This is {name}.")
        raise
