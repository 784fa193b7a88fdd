"""The rule: the right value, or an error with a message, and never another number."""

import collections
import math

import jax
import numpy as np

from fuzz import program, reference
from fuzz.values import draw_inputs
from jppl._backends.selection import use_backend
from kernel_support import use_kernel
from support import BACKENDS, UNOPTIMIZED

_LOGITS_PER_CASE = 2**19  # Compiling is slow, so each program gets as many draws as this allows.
_MOST_DRAWS = 24


def check(case, draws=None):
    """Raises if jppl is wrong. Returns counts of what was compared."""
    logits = case.slices * math.prod(case.tokens) * case.vocab
    is_interpreted = case.backend == "hopper" and not _is_emulated(case)
    draws = draws or range(
        2 if is_interpreted else min(max(_LOGITS_PER_CASE // logits, 1), _MOST_DRAWS)
    )
    counts = collections.Counter(cases=1)
    with jax.set_mesh(program.make_case_mesh(case)), _use_backend(case):
        try:
            compiled = _compile(case, _shard_inputs(case, _inputs(case, 0)))
        except (ValueError, TypeError) as error:
            if not any(words in str(error) for words in case.expected_errors):
                raise
            return counts + collections.Counter(rejected=1)
        for draw in draws:
            inputs = _inputs(case, draw)
            outputs = jax.device_get(compiled(_shard_inputs(case, inputs)))
            counts += _compare(case, inputs, outputs, reference.expected(case, inputs), draw)
    return counts


def _use_backend(case):
    if case.backend != "hopper":
        return use_backend(BACKENDS[case.backend])
    return use_kernel(emulated=_is_emulated(case), max_block_bytes=1 if case.seed % 2 else 2**30)


def _is_emulated(case):
    return bool(case.mesh or case.transform.checkpoint or case.seed % 3)


def _inputs(case, draw):
    with np.errstate(all="ignore"):  # A large negative logit may overflow a narrow dtype.
        return draw_inputs(case, draw)


def _shard_inputs(case, inputs):
    return jax.device_put(inputs, program.get_specs(case, inputs) if case.mesh else None)


def _compile(case, inputs):
    for transform in case.traced_before:
        jax.eval_shape(program.build(case, transform), inputs)
    lowered = jax.jit(program.build(case, case.transform)).lower(inputs)
    return lowered.compile(None if case.optimised else UNOPTIMIZED)


def _compare(case, inputs, outputs, expected, draw):
    assert outputs.keys() == expected.results.keys()
    counts = collections.Counter(draws=1)
    # The objective comes last, since a token's own value says more about a fault.
    for name in sorted(outputs, key=lambda name: (name.startswith(("d ", "tangent")), name)):
        right, actual = expected.results[name], np.asarray(outputs[name])
        dtype = inputs[name[2:]].dtype if name.startswith("d ") else np.float32
        assert actual.dtype == (np.int32 if name.endswith("ids") else dtype), name
        assert actual.shape == right.value.shape, name
        actual = actual.astype(np.float64)
        with np.errstate(all="ignore"):
            is_right = (abs(actual - right.value) <= right.error) | (actual == right.value)
        is_right |= np.isinf(right.error) | (np.isnan(actual) & np.isnan(right.value))
        if not is_right.all():
            index = tuple(int(i) for i in np.argwhere(~is_right)[0])
            raise AssertionError(
                f"In draw {draw}, `{name}` is wrong in {(~is_right).sum()} of {actual.size}. "
                f"At {index} it is {actual[index]:.9g}, and should be {right.value[index]:.9g} "
                f"within {right.error[index]:.3g}."
            )
        counts["numbers"] += actual.size
        counts["undecided"] += int(np.isinf(right.error).sum())
    name = f"d model.{case.specs['model'].main_array}"
    if expected.any_invalid and name in outputs:
        has_nan = np.isnan(np.asarray(outputs[name], np.float32)).any()
        assert has_nan, f"In draw {draw}, a token is invalid and `{name}` has no NaN."
    return counts
