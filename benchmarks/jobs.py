"""Each job twice: as a call of jppl, and as the plain formula that people write around optax."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from benchmarks.problems import TOP, Batch

GROUPS = 4000
EVERYTHING = ("values", "hidden", "kernel", "bias")
ALL_BUT_THE_KERNEL = ("values", "hidden")


class Job(NamedTuple):
    # The package is an argument, so that another checkout can run the same job.
    jppl_fn: Callable[
        ..., Any
    ]  # Of the package, a prediction, a batch and any teacher's prediction.
    plain: Callable[..., Any]  # Of float32 logits, a batch and any teacher's logits.
    trained: tuple[str, ...] = ()  # If any, the result is a loss, or a loss and what is logged.
    has_teacher: bool = False
    matmuls: int = 1  # The fewest that a head can take.


def _scored(values: Array, batch: Batch) -> Array:
    return jnp.where(jnp.expand_dims(batch.mask, range(batch.mask.ndim, values.ndim)), values, 0)


def _mean(values: Array, batch: Batch) -> Array:
    return _scored(values, batch).sum() / jnp.maximum(batch.mask.sum(), 1)


def _nll(z: Array, batch: Batch) -> Array:
    return _scored(optax.softmax_cross_entropy_with_integer_labels(z, batch.targets), batch)


def _entropy(z: Array, batch: Batch) -> Array:
    return _scored(optax.softmax_cross_entropy(z, jax.nn.softmax(z)), batch)


def _correct(z: Array, batch: Batch) -> Array:
    return (batch.mask & (z.argmax(-1) == batch.targets)).astype("float32")


def _kl(z: Array, batch: Batch, teacher: Array) -> Array:
    log_probs = jax.nn.log_softmax(z), jax.nn.log_softmax(teacher)
    return _scored(optax.losses.kl_divergence_with_log_targets(*log_probs), batch)


def _jsd(z: Array, batch: Batch, teacher: Array) -> Array:
    both = jax.nn.log_softmax(z), jax.nn.log_softmax(teacher)
    mixture = jnp.logaddexp(*both) - jnp.log(2)
    return _scored(sum((jnp.exp(x) * (x - mixture)).sum(-1) for x in both) / jnp.float32(2), batch)


def _log_probs(z: Array, batch: Batch) -> Array:
    return _scored(jnp.take_along_axis(jax.nn.log_softmax(z), batch.ids, -1), batch)


def _top_k(z: Array, batch: Batch) -> tuple[Array, Array]:
    log_probs, ids = lax.top_k(jax.nn.log_softmax(z), TOP)
    return jnp.where(batch.mask[..., None], ids, -1), _scored(log_probs, batch)


def _collision(log_probs: Array) -> Array:
    return jnp.exp(2 * log_probs).sum(-1)


def _smoothed(z: Array, batch: Batch) -> Array:
    lse = jax.nn.logsumexp(z, -1)
    return _mean(0.9 * _nll(z, batch) + 0.1 * (lse - z.mean(-1)) + 1e-4 * lse**2, batch)


def _by_group(z: Array, batch: Batch) -> Array:
    nats, count = (
        jax.ops.segment_sum(x.ravel(), batch.targets.ravel() % GROUPS, GROUPS)
        for x in (_nll(z, batch), batch.mask.astype("int32"))
    )
    return jnp.nan_to_num(nats / count)


def _tally_by_group(jppl: ModuleType, p: Any, batch: Batch) -> Array:
    groups = batch.targets % GROUPS
    return jnp.nan_to_num(jppl.tally(p, *batch[:2], groups=groups, num_groups=GROUPS).mean_nll)


def _clipped(values: dict[str, Array], old_log_prob: Array, advantage: Array) -> Array:
    ratio = jnp.exp(-values["nll"] - old_log_prob)
    gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
    return -gain - 0.01 * values["entropy"]


def _grpo(jppl: ModuleType, p: Any, batch: Batch) -> tuple[Array, Array]:
    stats = {"nll": jppl.stats.NLL(), "entropy": jppl.stats.Entropy(), "hit": jppl.stats.Correct()}
    args = batch.old_log_probs, batch.advantages
    loss, (_, values) = jppl.token_loss(p, *batch[:2], stats=stats, fn=_clipped, args=args)
    return loss, _mean(values["hit"], batch)


def _plain_grpo(z: Array, batch: Batch) -> tuple[Array, Array]:
    values = {"nll": _nll(z, batch), "entropy": _entropy(z, batch)}
    loss = _clipped(values, batch.old_log_probs, batch.advantages)
    return _mean(loss, batch), _mean(_correct(z, batch), batch)


def _distillation(name: str, plain: Callable[..., Array]) -> Job:
    def jppl_fn(jppl: ModuleType, p: Any, batch: Batch, teacher: Any) -> Array:
        stats = jppl.stats.NLL(), getattr(jppl.stats, name)(teacher)
        return jppl.token_loss(p, *batch[:2], stats=stats, fn=sum)[0]

    return Job(jppl_fn, lambda z, b, t: _mean(_nll(z, b) + plain(z, b, t), b), EVERYTHING, True, 4)


def _top_k_distillation(jppl: ModuleType, p: Any, batch: Batch) -> Array:
    stats = jppl.stats.LogProbs(batch.ids)
    return jppl.token_loss(p, None, batch.mask, stats=stats, fn=lambda values: -values.mean())[0]


def _candidate_loss(jppl: ModuleType, p: Any, batch: Batch) -> Array:
    stats = jppl.stats.NLL(candidates=batch.ids[..., :20])
    return jppl.token_loss(p, *batch[:2], stats=stats, fn=lambda nll: nll)[0]


def _plain_candidate_loss(z: Array, batch: Batch) -> Array:
    ids = jnp.concatenate([batch.targets[..., None], batch.ids[..., :20]], -1)
    is_repeat = jnp.tril(ids[..., None] == ids[..., None, :], -1).any(-1)
    logits = jnp.where(is_repeat, -jnp.inf, jnp.take_along_axis(z, ids, -1))
    return _mean(-jax.nn.log_softmax(logits)[..., 0], batch)


def _statistics(
    choose: Callable[..., Any], plain: Callable[..., Any], teacher: bool = False
) -> Job:
    def jppl_fn(jppl: ModuleType, p: Any, batch: Batch, *teachers: Any) -> Any:
        return jppl.token_stats(p, *batch[:2], stats=choose(jppl.stats, batch, *teachers))

    return Job(jppl_fn, plain, (), teacher, 1 + teacher)


def _lse(z: Array, batch: Batch) -> Array:
    return _scored(jax.nn.logsumexp(z, -1), batch)


# The square keeps the cotangent unknown until the forward pass is over, as in DPO.
_SQUARED = Job(
    lambda jppl, p, b: _mean(jppl.token_nll(p, *b[:2]) ** 2, b),
    lambda z, b: _mean(_nll(z, b) ** 2, b),
    EVERYTHING,
    matmuls=3,
)
_GRPO = Job(_grpo, _plain_grpo, EVERYTHING, matmuls=3)

FUNCTIONS = {
    "token_nll": Job(lambda jppl, p, b: jppl.token_nll(p, *b[:2]), _nll),
    "forward": Job(
        lambda jppl, p, b: jppl.perplexity(p, *b[:2])["mean_nll"], lambda z, b: _mean(_nll(z, b), b)
    ),
    "sequence_perplexity": Job(
        lambda jppl, p, b: jppl.sequence_perplexity(p, *b[:2])["mean_nll"],
        lambda z, b: _nll(z, b).sum(-1) / b.mask.sum(-1),
    ),
    "tally": Job(
        lambda jppl, p, b: jppl.tally(p, *b[:2]).mean_nll, lambda z, b: _mean(_nll(z, b), b)
    ),
    "tally by group": Job(_tally_by_group, _by_group),
    "train": Job(
        lambda jppl, p, b: jppl.cross_entropy(p, *b[:2])[0],
        lambda z, b: _mean(_nll(z, b), b),
        EVERYTHING,
        matmuls=3,
    ),
    "train with smoothing and z-loss": Job(
        lambda jppl, p, b: jppl.cross_entropy(p, *b[:2], label_smoothing=0.1, z_loss=1e-4)[0],
        _smoothed,
        EVERYTHING,
        matmuls=3,
    ),
    "token_nll gradient": _SQUARED,
    "token_nll mean": Job(
        lambda jppl, p, b: jppl.token_nll(p, *b[:2]).mean(),
        lambda z, b: _nll(z, b).mean(),
        EVERYTHING,
        matmuls=3,
    ),
    "token_entropy": Job(lambda jppl, p, b: jppl.token_entropy(p, b.mask), _entropy),
    "token_correct": Job(lambda jppl, p, b: jppl.token_correct(p, *b[:2]), _correct),
    "token_kl": Job(lambda jppl, p, b, t: jppl.token_kl(t, p, b.mask), _kl, (), True, 2),
}
STATISTICS = {
    "four statistics": _statistics(
        lambda s, b: (s.NLL(), s.Entropy(), s.Correct(), s.LogSumExp()),
        lambda z, b: (_nll(z, b), _entropy(z, b), _correct(z, b), _lse(z, b)),
    ),
    "three statistics": _statistics(
        lambda s, b: (s.NLL(), s.Entropy(), s.Correct()),
        lambda z, b: (_nll(z, b), _entropy(z, b), _correct(z, b)),
    ),
    "NLL of 20 candidates": Job(_candidate_loss, _plain_candidate_loss, EVERYTHING),
    "LogSumExp": _statistics(lambda s, b: s.LogSumExp(), _lse),
    "MaxLogit": _statistics(lambda s, b: s.MaxLogit(), lambda z, b: _scored(z.max(-1), b)),
    "TopK": _statistics(lambda s, b: s.TopK(TOP), _top_k),
    "LogProbs": _statistics(lambda s, b: s.LogProbs(b.ids), _log_probs),
    "JSD": _statistics(lambda s, b, teacher: s.JSD(teacher), _jsd, teacher=True),
    "Custom": _statistics(
        lambda s, b: s.Custom(_collision),
        lambda z, b: _scored(_collision(jax.nn.log_softmax(z)), b),
    ),
    "GRPO": _GRPO,
    "distillation by KL": _distillation("KL", _kl),
    "distillation by JSD": _distillation("JSD", _jsd),
    "distillation by top k": Job(
        _top_k_distillation, lambda z, b: _mean(-_log_probs(z, b).mean(-1), b), EVERYTHING, False, 3
    ),
}
JOBS = {
    **FUNCTIONS,
    **STATISTICS,
    "frozen kernel": _SQUARED._replace(trained=ALL_BUT_THE_KERNEL, matmuls=2),
    "GRPO with a frozen kernel": _GRPO._replace(trained=ALL_BUT_THE_KERNEL, matmuls=2),
}
