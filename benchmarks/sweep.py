"""Every function, prediction and way of calling, beside the plain formula, on awkward inputs."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import AxisType

import jppl
from benchmarks.cases import Case
from benchmarks.jobs import FUNCTIONS, JOBS, STATISTICS
from benchmarks.problems import Problem
from benchmarks.timing import Contender, Result, compile_contender, race

MAIN = ("forward", "train")
HIDDEN_SIZE = 320


def _problem(kind: str, tokens: Any, vocab: int, dtype: str, share_scored: float = 1) -> Problem:
    options = ("softcap",) if kind == "Logits" else ()
    return Problem(kind, tokens, vocab, dtype, HIDDEN_SIZE, share_scored, options=options)


FOR_EVERY_JOB = [
    _problem("logits", (1, 1), 65, "float32"),
    _problem("logits", (64, 256), 65, "float32"),
    _problem("logits", (7, 333), 8191, "float32"),
    _problem("Logits", (7, 333), 8191, "bfloat16", 0.9),
    _problem("Probs", (7, 333), 8191, "float32", 0.9),
    _problem("head", (7, 333), 8191, "float32"),
]
FOR_MAIN_JOBS = [
    _problem("logits", (1, 1), 262144, "bfloat16"),
    _problem("logits", (3, 7), 259, "float32", 0.9),
    _problem("logits", (8, 1), 8191, "float32"),
    _problem("logits", (32, 1), 50257, "bfloat16"),
    _problem("logits", (1, 131072), 259, "bfloat16", 0.9),
    _problem("logits", (7, 333), 8191, "float16", 0.3),
    _problem("logits", (3, 67), 262144, "bfloat16", 0.9),
    _problem("head", (1, 1), 50257, "bfloat16"),
    _problem("head", (8, 1), 262144, "float32"),
    _problem("head", (3, 7), 259, "float32", 0.9),
    _problem("head", (64, 256), 65, "float32"),
    _problem("head", (1, 32768), 259, "bfloat16", 0.9),
    _problem("head", (7, 333), 8191, "float16", 0.3),
    _problem("head", (3, 67), 262144, "bfloat16", 0.9),
]


def _cases(problems: list[Problem], jobs: Any) -> Iterator[Case]:
    for problem in problems:
        for job in jobs:
            # The plain formula renormalises probabilities, so its gradient is another function's.
            if not (problem.kind == "Probs" and JOBS[job].trained):
                yield Case(problem, job)


def functions(size: str) -> Iterator[Case]:
    yield from _cases(FOR_EVERY_JOB[:1] if size == "small" else FOR_EVERY_JOB, FUNCTIONS)
    yield from _cases([] if size == "small" else FOR_MAIN_JOBS, MAIN)


def features(size: str) -> Iterator[Case]:
    """Each statistic and token loss, temperatures, and int8 kernels."""
    tokens, vocab = ((3, 7), 259) if size == "small" else ((7, 111), 8191)
    head, stored = (_problem(kind, tokens, vocab, "bfloat16") for kind in ("head", "Logits"))
    others = [FOR_EVERY_JOB[0], _problem("logits", tokens, vocab, "float32", 0.9)]
    yield from _cases([head] if size == "small" else [*others, head], STATISTICS)
    yield from _cases([replace(x, options=("temperature",)) for x in (stored, head)], MAIN)
    yield from _cases([replace(head, options=("int8",))], ("forward", "frozen kernel"))


def random_shapes(size: str, seed: int = 0) -> Iterator[Case]:
    """Small odd batches, prime lengths, and vocabularies from 65 to 262,144."""
    rng = np.random.default_rng(seed)
    primes = [n for n in range(2, 2048) if all(n % d for d in range(2, math.isqrt(n) + 1))]
    count, most_logits = (2, 2**21) if size == "small" else (24, 2**25)
    for _ in range(count):
        batch, vocab = int(rng.choice([1, 3, 5, 7])), round(65 * (262144 / 65) ** rng.random())
        length = int(rng.choice([n for n in primes if n == 2 or batch * n * vocab <= most_logits]))
        kind = str(rng.choice(["logits", "logits", "Logits", "head", "tied head"]))
        dtype, share = str(rng.choice(["bfloat16", "float32"])), float(rng.choice([1, 0.9, 0.5]))
        job = str(rng.choice(MAIN if rng.random() < 0.5 else list(JOBS)))
        yield Case(_problem(kind, (batch, length), vocab, dtype, share), job)


def batches(size: str) -> Iterator[Case]:
    """The gradient of stored logits, at batch sizes that do and do not split evenly over cores."""
    length, vocab = (7, 259) if size == "small" else (131, 100277)
    for dtype in ("bfloat16", "float32"):
        for batch in (1, 2, 3, 5, 7, 8):
            yield Case(_problem("logits", (batch, length), vocab, dtype), "train")


def calls(size: str) -> Iterator[Case]:
    """Mapped and sharded."""
    for kind in ("logits", "head"):
        problem = _problem(kind, (8, 333), 259 if size == "small" else 8191, "float32")
        for job in (*MAIN, "four statistics", "GRPO"):
            # Under `vmap`, each sequence would get a gradient of its own for the kernel.
            if not (problem.is_head and JOBS[job].trained):
                yield Case(problem, job, vmapped=True)
            for mesh_type in (AxisType.Explicit, AxisType.Auto) if jax.device_count() > 1 else ():
                yield Case(problem, job, mesh_type=mesh_type, num_devices=2)


def overheads(size: str) -> Iterator[Result]:
    """Calls outside `jit`, and the functions that read no logits on the device."""
    vocab = 259 if size == "small" else 8191
    job = JOBS["token_nll"]
    for kind, tokens in [("logits", (1, 1)), ("logits", (8, 333)), ("head", (8, 333))]:
        problem = _problem(kind, tokens, vocab, "float32")
        arrays, batch = problem.arrays(), problem.batch()
        jppl_fn = functools.partial(job.jppl_fn, jppl, problem.prediction(jppl, arrays), batch)
        plain = functools.partial(lambda p, a, b: job.plain(p.logits(a), b), problem, arrays, batch)
        yield _race(f"{problem}, token_nll outside jit", jppl_fn, plain)

    problem = _problem("logits", (1000,), 100, "float32")
    z, ids = np.asarray(problem.arrays()["values"]), np.asarray(problem.batch().targets)
    probs = np.asarray(jax.nn.softmax(z))

    def perplexity(z: Any) -> float:
        return float(jnp.exp(optax.softmax_cross_entropy_with_integer_labels(z, ids).mean()))

    yield _race(
        f"{problem}, eager.perplexity",
        lambda: jppl.eager.perplexity(z, ids)["perplexity"],
        lambda: perplexity(z),
    )
    yield _race(
        f"{problem}, eager.perplexity_from_probs",
        lambda: jppl.eager.perplexity_from_probs(probs, ids),
        lambda: perplexity(jnp.log(probs)),
    )

    def shift(tokens: Array, real: Array) -> Any:
        mask = real & jnp.roll(real, -1, 1).at[:, -1].set(False)
        return jnp.where(mask, jnp.roll(tokens, -1, 1), -100), mask

    args = _problem("logits", (8, 4096), vocab, "float32", 0.9).batch()[:2]
    both = {
        "jppl": compile_contender(jppl.next_token_targets, *args),
        "plain": compile_contender(shift, *args),
    }
    yield race("8 x 4096 tokens, next_token_targets", both)


def _race(case: str, jppl_fn: Callable[[], Any], plain: Callable[[], Any]) -> Result:
    def waiting(run: Callable[[], Any]) -> Contender:
        return Contender(lambda: jax.block_until_ready(run()))

    return race(case, {"jppl": waiting(jppl_fn), "plain": waiting(plain)})
