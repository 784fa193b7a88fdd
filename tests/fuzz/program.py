"""Builds the JAX program for a case.

Every program gives a dict: "objective", a scalar; each result of the call; and "d <name>" for each
derivative.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import AxisType, Mesh

import jppl
from fuzz.cases import MEANS, PER_TOKEN_FUNCTIONS, SHARD_MAPS, SLICES
from fuzz.values import is_sliced
from support import HalvedHead


@dataclasses.dataclass(frozen=True)
class Adapted(jppl.Prediction):
    """A custom Prediction: a head with a low-rank adapter."""

    hidden: jax.Array
    kernel: jax.Array
    down: jax.Array
    up: jax.Array
    bias: jax.Array | None = None

    def layouts(self):
        per_token, columns = jppl.Layout(per_token=True), jppl.Layout(vocab=-1)
        shared = {"kernel": columns, "down": jppl.Layout(), "up": columns, "bias": columns}
        return {"hidden": per_token, **shared}

    def project(self):
        hidden = self.hidden.astype("float32")
        z = hidden @ self.kernel.astype("float32") + hidden @ self.down @ self.up
        return (
            z if self.bias is None else z + lax.broadcast_to_rank(self.bias, z.ndim).astype(z.dtype)
        )


@dataclasses.dataclass(frozen=True)
class Cosine(jppl.Head):
    """It divides each hidden state by its norm, so it has no derivative at 0."""

    pull_back = jppl.Prediction.pull_back

    def project(self):
        hidden = self.hidden.astype("float32")
        unit = hidden / jnp.linalg.norm(hidden, axis=-1, keepdims=True)
        return jppl.Head(unit, self.kernel.astype("float32"), self.bias).project()


_CLASSES = {"adapted": Adapted, "subclass": HalvedHead, "cosine": Cosine}


def make_case_mesh(case):
    if not case.mesh:
        return None
    devices = np.reshape(jax.devices("cpu")[: SLICES * case.vocab_shards], (SLICES, -1))
    return Mesh(devices, ("data", "model"), axis_types=(AxisType[case.mesh],) * 2)


def get_specs(case, inputs):
    """Slices go to a `shard_map`'s devices. Under `jit`, the first token axis is split."""
    columns = "model" if case.vocab_shards > 1 else None

    def spec(name, array):
        if name == "direction":
            return spec(case.transform.trained[0], array)
        role, _, field = name.rpartition(".")
        axes = [None] * array.ndim
        if is_sliced(name, array):
            axes[0 if case.mapping in SHARD_MAPS else 1] = "data"
        if field in ("values", "kernel", "bias", "kernel_scale", "up"):
            axes[0 if field == "kernel" and case.specs[role].kind == "tied" else -1] = columns
        return P(*axes)

    return {name: spec(name, array) for name, array in inputs.items()}


def build(case, transform):
    call = functools.partial(_call, case)
    call = jax.checkpoint(call) if transform.checkpoint else call

    def gradients(fn, inputs):
        def objective(trained):
            results = fn(inputs | trained)
            return results["objective"], results

        trained = {name: inputs[name] for name in transform.trained}
        actual, results = jax.grad(objective, has_aux=True)(trained)
        return results | {f"d {name}": gradient for name, gradient in actual.items()}

    def run(inputs):
        inputs = dict(inputs)
        direction = inputs.pop("direction", None)
        if transform.derivative == "grad inside":
            return _mapped(case, functools.partial(gradients, call), inputs)
        whole = functools.partial(_mapped, case, call)
        if transform.derivative in ("grad", "jvp of grad"):
            whole = functools.partial(gradients, whole)
        if direction is None:
            return whole(inputs)
        (name,) = transform.trained
        results, tangents = jax.jvp(
            lambda x: whole(inputs | {name: x}), [inputs[name]], [direction]
        )
        return results | {"tangent": tangents.get(f"d {name}", tangents["objective"])}

    return run


def _mapped(case, call, inputs):
    """One call for each slice. The objectives add up, as do the gradients of shared arrays."""
    sliced = {name: x for name, x in inputs.items() if is_sliced(name, x)}
    shared = {name: x for name, x in inputs.items() if name not in sliced}

    def only_slice(sliced, shared):
        results = call({name: x[0] for name, x in sliced.items()} | shared)
        return {name: x[None] for name, x in results.items()}

    if case.mapping in SHARD_MAPS:
        specs = get_specs(case, inputs)
        results = jax.shard_map(
            only_slice,
            in_specs=tuple({name: specs[name] for name in part} for part in (sliced, shared)),
            out_specs=P("data"),
            check_vma=case.mapping == "shard_map",
        )(sliced, shared)
    elif case.mapping == "vmap":
        same = {name: x[0] for name, x in sliced.items() if name.startswith(case.unmapped)}
        own = {name: x for name, x in sliced.items() if name not in same}
        axes = {name: min(case.vmap_axis, x.ndim - 1) for name, x in own.items()}
        own = {name: jnp.moveaxis(x, 0, axes[name]) for name, x in own.items()}
        results = jax.vmap(lambda one: call(one | same | shared), (axes,))(own)
    elif case.mapping == "scan":
        results = lax.map(lambda one: call(one | shared), sliced)
    else:
        results = only_slice(sliced, shared)
    summed = {"objective", *(f"d {name}" for name in shared)}
    return {name: x.sum(0) if name in summed else x for name, x in results.items()}


def _call(case, inputs):
    model, *reference = (_prediction(case, role, inputs) for role in case.specs)
    targets, mask = inputs.get("targets"), inputs.get("mask")
    options = {name: inputs[name] for name in ("weights", "denominator") if name in inputs}
    if case.function in MEANS:
        result = getattr(jppl, case.function)(model, targets, mask)
        mean = result.mean_nll if case.function == "tally" else result["mean_nll"]
        return {"objective": inputs["gain"] * mean}
    if case.function == "cross_entropy":
        options |= {"label_smoothing": case.label_smoothing, "z_loss": case.z_loss}
        loss, tally = jppl.cross_entropy(model, targets, mask, **options)
        return {"objective": inputs["gain"] * loss, "mean_nll": tally.mean_nll}

    def total(values, token_axes):
        used = [x for x, stat in zip(values, case.statistics, strict=True) if stat.in_loss]
        # The last of several ids may be padding, so the loss leaves it out.
        used = [x[..., : max(x.shape[-1] - 1, 1)] if x.ndim > token_axes else x for x in used]
        return sum(x.sum(range(token_axes, x.ndim)) for x in used)

    def token_loss(values, argument, *flags):
        value = total(values, 0)
        if case.argument_dtype == "key":
            value += 0 * jax.random.uniform(*flags)
        factor = inputs["closure"]
        if case.argument_dtype in (
            "bool",
            "int64",
        ):  # It is 1 at a scored token, and 0 / 0 elsewhere.
            factor *= flags[0].astype("float32") / flags[0].astype("float32")
        loss = argument * value + factor * jnp.tanh(value)
        return inputs["gain"] * loss if case.scales_fn else loss

    if case.function in PER_TOKEN_FUNCTIONS:
        arrays = *reference, model, *([targets] if case.has_targets else []), mask
        values = (getattr(jppl, case.function)(*arrays),)
    else:
        stats = tuple(_statistic(case, i, inputs, *reference) for i in range(len(case.statistics)))
    if case.function == "token_stats":
        values = jppl.token_stats(model, targets, mask, stats=stats)
    if case.function == "token_loss":
        options |= {"stats": stats, "fn": token_loss, "args": (inputs["argument"],)}
        if case.argument_dtype == "key":
            options["args"] += (jax.random.wrap_key_data(inputs["flags"]),)
        elif case.argument_dtype:
            options["args"] += (inputs["flags"],)
        loss, (tally, values) = jppl.token_loss(model, targets, mask, **options)
        results = {"objective": loss if case.scales_fn else inputs["gain"] * loss}
        results |= {} if tally is None else {"mean_nll": tally.mean_nll}
    else:
        results = {"objective": (inputs["cotangent"] * total(values, len(case.tokens))).sum()}
    for index, (statistic, value) in enumerate(zip(case.statistics, values, strict=True)):
        if statistic.name == "TopK":
            results[f"TopK {index} ids"], value = value
        results[f"{statistic.name} {index}"] = value
    return results


def _prediction(case, role, inputs):
    spec = case.specs[role]
    arrays = {name.partition(".")[2]: x for name, x in inputs.items() if name.startswith(role)}
    if spec.kind == "array":
        return arrays["values"]
    options = {
        "scale": spec.scale,
        "softcap": spec.softcap,
        "temperature": spec.temperature,
        "vocab_size": case.vocab if spec.padding else None,
        "vocab_axis": "model" if case.vocab_shards > 1 else None,
        "implementation": "mosaic_gpu" if case.backend == "hopper" else None,
    }
    options = {name: value for name, value in options.items() if value is not None} | arrays
    if spec.kind == "tied":
        return jppl.Head.tied(options.pop("hidden"), options.pop("kernel"), **options)
    return (_CLASSES.get(spec.kind) or getattr(jppl, spec.kind))(**options)


def _statistic(case, index, inputs, reference=None):
    drawn = case.statistics[index]
    statistic = getattr(jppl.stats, drawn.name.replace("Candidates", "NLL"))
    match drawn.name:
        case "TopK":
            return statistic(drawn.k)
        case "LogProbs" | "Candidates":
            return statistic(inputs[f"ids{index}"])
        case "KL":
            return statistic(reference, reverse=drawn.reverse, temperature=drawn.temperature)
        case "JSD":
            return statistic(reference, beta=drawn.beta, temperature=drawn.temperature)
        case "Custom":
            spec = reference if isinstance(reference, jppl.Prediction) else jppl.Logits(reference)
            factor = inputs["custom_closure"] if drawn.has_closure else 1
            return statistic(
                lambda *args: factor * _collisions(*args),
                lax.stop_gradient(inputs["argument"]),
                spec,
            )
    return statistic()


def _collisions(log_probs, weight, reference_log_probs):
    return (weight * jnp.exp(2 * log_probs) + jnp.exp(log_probs + reference_log_probs)).sum()
