"""Draws the arrays for a case, with the values at which softmax code tends to go wrong.

The inputs are a flat dict. An array that has token axes also has a first axis of slices.
"""

import jax.numpy as jnp
import numpy as np

from fuzz.cases import Sampler

RANK = 2  # Of the adapter in a custom Prediction.


def is_sliced(name, array):
    name = name.rpartition(".")[2]
    per_token = ("values", "hidden", "targets", "mask", "weights", "argument", "flags", "cotangent")
    return name in per_token or name.startswith("ids") or (name == "temperature" and array.ndim > 0)


def reads_only_candidates(case):
    names = [statistic.name for statistic in case.statistics]
    return names == ["Candidates"] and case.specs["model"].kind != "Probs"


def draw_inputs(case, draw):
    sampler = Sampler(case.seed, draw)
    rng, shape = sampler.rng, (case.slices, *case.tokens)
    targets = rng.integers(0, case.vocab, shape)
    banned = _draw_banned(sampler, case.vocab)
    if sampler.chance(0.9):
        targets = rng.choice(np.flatnonzero(~banned), shape)
    fill_value = sampler.pick(-np.inf, -np.inf, -1e9, -1e30, "least")
    inputs = {}
    for role, spec in case.specs.items():
        own = banned & sampler.chance(0.9)
        arrays = _draw_arrays(sampler, spec, case.vocab, targets, own, fill_value)
        inputs |= {f"{role}.{name}": array for name, array in arrays.items()}

    for index, statistic in enumerate(case.statistics):
        if statistic.name in ("LogProbs", "Candidates"):
            ids = rng.choice(np.flatnonzero(~banned), (*shape, statistic.k))
            ids[..., 0] = np.where(rng.random(shape) < 0.3, targets, ids[..., 0])
            first_padded = 0 if statistic.name == "Candidates" else max(statistic.k - 1, 1)
            ids[..., first_padded:][rng.random(ids[..., first_padded:].shape) < 0.3] = -1
            inputs[f"ids{index}"] = ids.astype(np.int32)
    gain = sampler.pick(1.0, 1.0, -3.0, 2.0**-40, 2.0**16, 10 ** rng.uniform(-30, 30))
    spread = sampler.pick(0, 0, 10)
    floats = {
        "gain": gain,
        "cotangent": gain * rng.normal(size=shape) * 2.0 ** rng.uniform(-spread, 0, shape),
        "argument": rng.normal(size=shape),
        "closure": rng.normal(),
        "custom_closure": rng.normal(),
    }
    if case.weighted:
        signed = case.has_denominator and sampler.chance(0.5)
        floats["weights"] = rng.uniform(-1 if signed else 0.1, 2, shape) * (rng.random(shape) < 0.9)
    if case.has_denominator:
        floats["denominator"] = sampler.pick(1.0, 7.0, 4096.0)
    inputs |= {name: np.array(value, np.float32) for name, value in floats.items()}
    if case.has_targets:
        inputs["targets"] = targets.astype(np.int32)

    scored = _leave_some_unscored(sampler, case, inputs)
    if case.argument_dtype:
        is_key = case.argument_dtype == "key"
        flags = (
            rng.integers(0, 2**32, (*shape, 2), "uint32")
            if is_key
            else scored.astype(case.argument_dtype)
        )
        inputs["flags"] = flags
    if scored.any() and sampler.chance(0.1):
        _invalidate_token(sampler, case, inputs, sampler.pick(*map(tuple, np.argwhere(scored))))
    for name, array in inputs.items():
        if is_sliced(name, array) and name.startswith(case.unmapped):
            array[1:] = array[0]
    if "jvp" in (case.transform.derivative or ""):
        inputs["direction"] = _draw_direction(rng, case.specs["model"], inputs)
    return inputs


def _draw_banned(sampler, vocab):
    """No columns, some, or a run of them that is long enough to fill a tile."""
    columns = np.arange(vocab)
    some = sampler.rng.random(vocab) < 0.2
    banned = sampler.maybe(0.35, some, columns < vocab * 0.6, columns >= vocab * 0.4)
    return np.zeros(vocab, bool) if banned is None or banned.all() else banned


def _draw_margins(sampler, shape):
    """How far each target's logit is pushed up: NLLs from 1e-10 or less to several hundred."""
    low, high = sampler.pick((0, 0), (-10, 10), (10, 35), (-95, -30), (-300, 35), (-300, 35))
    return sampler.rng.uniform(low, high, shape) * (
        sampler.rng.random(shape) < sampler.pick(0.1, 0.7, 1)
    )


def _draw_arrays(sampler, spec, vocab, targets, banned, fill_value):
    rng, width = sampler.rng, vocab + spec.padding
    banned = np.pad(banned, (0, spec.padding))
    fill_value = float(jnp.finfo(spec.dtype).min) if fill_value == "least" else fill_value
    offsets = (
        (-100, 100) if "float16" in (spec.dtype, spec.kernel_dtype) else (-100, -100, 100, 1e6)
    )
    offset, spread = sampler.maybe(0.4, *offsets) or 0, sampler.pick(0.1, 1, 4, 4, 20)
    margins = _draw_margins(sampler, targets.shape)
    if spec.is_head:
        arrays = _draw_head(sampler, spec, width, targets, margins, offset, spread)
        if spec.bias:
            arrays["bias"] = np.where(banned, fill_value, arrays["bias"]).astype(
                jnp.dtype(spec.dtype)
            )
    else:
        z = spread * rng.normal(size=(*targets.shape, width))
        pushed = np.where(margins, z.max(-1) + margins, z[..., 0])
        np.put_along_axis(z, targets[..., None], pushed[..., None], -1)
        z = np.round(z) if sampler.chance(0.15) else z  # This makes ties.
        if spec.dtype != "float16" and sampler.chance(0.1):
            z, offset = 0 * z, sampler.pick(1e6, 1e9, -1e9)
        z = np.where(banned, fill_value, z + offset)
        z[..., vocab:] = sampler.pick(0, 1e4, np.nan)
        if spec.kind == "Probs":
            z = np.exp(np.maximum(z - z.max(-1, keepdims=True), -60)) * ~banned
            z /= z.sum(-1, keepdims=True)
        arrays = {"values": z.astype(jnp.dtype(spec.dtype))}
    if spec.scale == "array":
        arrays["scale"] = np.array(sampler.pick(0.7, 1, 1 / 0.7), np.float32)
    if isinstance(spec.temperature, int):
        shape = targets.shape[: 1 + spec.temperature] if spec.temperature else ()
        arrays["temperature"] = np.array(rng.uniform(0.5, 2, shape), np.float32)
    return arrays


def _draw_head(sampler, spec, width, targets, margins, offset, spread):
    rng = sampler.rng
    kernel = rng.normal(size=(spec.hidden_size, width)) / spec.hidden_size**0.5
    arrays, column_scale = {}, 1
    if spec.kernel_scale:
        quantization_scale = {"int8": 40, "int4": 2.5}.get(
            spec.kernel_dtype, 1
        ) * spec.hidden_size**0.5
        column_scale = rng.uniform(0.5, 1.5, width) / quantization_scale
        arrays["kernel_scale"] = column_scale.astype(np.float32)
        kernel *= quantization_scale
    if "int" in spec.kernel_dtype:
        limits = jnp.iinfo(spec.kernel_dtype)
        kernel = np.round(kernel).clip(limits.min, limits.max)
    toward_target = (kernel * column_scale).T[targets]
    hidden = spread * rng.normal(size=toward_target.shape) + margins[..., None] * toward_target
    if spec.bias:
        arrays["bias"] = offset + rng.normal(size=width)
    elif offset and not spec.kernel_scale:
        hidden[..., -1], kernel[-1] = 1, offset
    if spec.kind == "adapted":
        arrays["down"] = (rng.normal(size=(spec.hidden_size, RANK)) / spec.hidden_size).astype(
            np.float32
        )
        arrays["up"] = rng.normal(size=(RANK, width)).astype(np.float32)
    kernel = kernel.T if spec.kind == "tied" else kernel
    return arrays | {
        "hidden": hidden.astype(jnp.dtype(spec.dtype)),
        "kernel": kernel.astype(np.float32).astype(jnp.dtype(spec.kernel_dtype)),
    }


def _leave_some_unscored(sampler, case, inputs):
    """Masks tokens or gives them the ignored id, and fills their inputs with garbage."""
    rng, shape = sampler.rng, (case.slices, *case.tokens)
    scored = rng.random(shape) < sampler.pick(1, 1, 0.9, 0.9, 0.5, 0.5, 0.1, 0.1, 0)
    if sampler.chance(0.3):  # A block's padding rows may repeat the last token.
        scored.reshape(case.slices, -1)[:, -1] = True
    ignored = ~scored & case.has_targets & (rng.random(shape) < (0.3 if case.mask_dtype else 1))
    if case.unmapped:  # A shared array's garbage must lie under every member's mask.
        scored[1:], ignored[1:] = scored[0], ignored[0]
    if case.mask_dtype:
        inputs["mask"] = (scored | ignored).astype(case.mask_dtype)
    elif not case.has_targets:
        scored[...] = True
    for name, array in inputs.items():
        if (
            is_sliced(name, array)
            and array.ndim >= len(shape)
            and name not in ("mask", "cotangent")
        ):
            is_id = array.dtype == np.int32
            array[~scored] = (
                sampler.pick(-1, 2**31 - 1) if is_id else sampler.pick(np.nan, np.nan, np.inf)
            )
    if case.has_targets:
        inputs["targets"][ignored] = -100
    return scored


def _invalidate_token(sampler, case, inputs, token):
    """Makes one scored token invalid, in one of the ways that the manual lists."""
    spec = case.specs["model"]
    row = inputs[f"model.{spec.main_array}"][token]
    column = sampler.rng.integers(spec.hidden_size or case.vocab)
    variants = [(row, column, np.nan)]
    if spec.kind == "Probs":
        variants += [(row, column, -0.01), (row, column, 2)]
    elif not spec.is_head:
        variants += [(row, column, np.inf), (row, slice(None), -np.inf)]
    if case.has_targets:
        variants += [(inputs["targets"], token, sampler.pick(-1, case.vocab))]
    if reads_only_candidates(case):  # Only the candidates' columns are computed.
        variants = variants[:1] if spec.is_head else []
    if case.mask_dtype in ("int32", "float32"):
        variants += [(inputs["mask"], token, 2)]
    for name in (name for name in inputs if name.startswith("ids")):
        variants += [(inputs[name], (*token, -1), sampler.pick(-2, case.vocab))]
    for name in ("model.scale", "model.temperature"):
        if name in inputs:
            variants += [(inputs[name], token[: inputs[name].ndim], sampler.pick(0, -1))]
    array, index, value = sampler.pick(*variants)
    array[index] = value


def _draw_direction(rng, spec, inputs):
    """A direction in which the logits change by about 1."""
    array = inputs[f"model.{spec.main_array}"]
    direction = np.round(16 * rng.uniform(-1, 1, array.shape)).astype(np.float32) / 16
    if spec.is_head:
        direction[..., -1] = 0  # That feature may carry a large offset.
    return direction * np.nan_to_num(array, posinf=0) if spec.kind == "Probs" else direction
