"""The right results for a case, from textbook formulas and their derivatives written by hand.

It shares no code with jppl, and uses NumPy alone. Each result carries its own tolerance.
"""

import collections
import dataclasses
import functools

import jax.numpy as jnp
import numpy as np

from fuzz.bounded import NEGLIGIBLE, SMALLEST, UNIT, Bounded, exact, rearrange, sum_depth, where
from fuzz.cases import LOSSES, MEANS
from fuzz.values import is_sliced

_STEP = 2.0**-16  # For the one derivative that is a finite difference.


@dataclasses.dataclass
class Expected:
    results: dict[str, Bounded]
    any_invalid: bool


class Distribution:
    """The softmax of final logits `(tokens, vocab)`, which collects the gradient for them."""

    def __init__(self, logits, ties, slack, as_given=False):
        self.logits, self.ties, self.slack, self.as_given = logits, ties, slack, as_given
        self.rows = np.arange(len(logits.value))
        self.gradient = exact(np.zeros_like(logits.value))
        self.gradient_size = 0  # Before its terms cancel.
        top = logits.value.argmax(-1)
        largest = logits[self.rows, top][:, None]
        if as_given:
            self.accurate_log_probs = logits
            self.log_sum_exp = exact(0 * top).add_error(
                UNIT + abs(np.exp(logits.value).sum(-1) - 1)
            )
        else:
            # Logits that come from equal numbers are rounded alike, however large they are.
            gaps = where(ties == ties[self.rows, top][:, None], 0, logits - largest)
            is_top = np.arange(ties.shape[1]) == top[:, None]
            log_total = where(is_top, 0, gaps.exp()).sum(-1, keepdims=True).log1p()
            self.accurate_log_probs, self.log_sum_exp = (
                gaps - log_total,
                (largest + log_total)[:, 0],
            )
        self.log_probs = self.accurate_log_probs.add_error(slack[:, None])
        self.log_sum_exp = self.log_sum_exp.add_error(slack)
        self.probs = self.log_probs.exp()

    def at_temperature(self, temperature):
        if temperature == 1:
            return self
        return Distribution(self.logits / temperature, self.ties, self.slack / min(temperature, 1))

    def add(self, *terms):
        self.gradient += sum(terms)
        self.gradient_size += sum(abs(term.value) for term in terms)

    def add_for_log_probs(self, cotangent):
        shared = [] if self.as_given else [-self.probs * cotangent.sum(-1, keepdims=True)]
        self.add(cotangent, *shared)

    def add_from(self, tempered, temperature):
        if tempered is not self:
            self.gradient += tempered.gradient / temperature
            self.gradient_size += tempered.gradient_size / temperature


class Model:
    """One prediction's logits for some tokens, and the way back from them to its arrays."""

    def __init__(self, spec, arrays, vocab, targets):
        self.spec, self.vocab, self.arrays = spec, vocab, arrays
        self.intermediates = {}  # Each step's input, in order.
        z = self._project() if spec.is_head else exact(arrays["values"][:, :vocab])
        ties = np.indices(z.value.shape)[1] if spec.is_head else z.value
        self.is_valid = ~np.isnan(z.value).any(-1) & (z.value < np.inf).all(-1)
        self.is_valid &= (z.value > -np.inf).any(-1)
        if spec.kind == "Probs":
            self.is_valid &= (z.value >= 0).all(-1) & (abs(z.value.sum(-1) - 1) <= 0.02)
            z = z.log()
        self.raw = z
        self.scale = arrays.get("scale", spec.scale)
        self.temperature = arrays.get("temperature", spec.temperature)
        if self.scale is not None:
            self.is_valid &= self.scale > 0
            self.intermediates["scale"], z = z, z * self.scale
        if spec.softcap:
            self.intermediates["softcap"] = z
            z = where(np.isinf(z.value), z, spec.softcap * (z / spec.softcap).tanh())
        if self.temperature is not None:
            self.temperature = np.reshape(self.temperature, (-1, 1))
            self.is_valid &= self.temperature[:, 0] > 0
            self.intermediates["temperature"], z = z, z / self.temperature
        # The manual promises a tiny NLL its digits. The other statistics may be summed about the
        # target's logit, which costs them a rounding for each nat that it lies below the largest.
        below = z.value.max(-1) - z.value[np.arange(len(targets)), targets]
        slack = UNIT * (sum_depth(vocab) + np.minimum(np.nan_to_num(below), 100))
        if spec.is_head:  # It may work out the largest logit twice, and round it differently.
            slack = slack + z.error[np.arange(len(targets)), z.value.argmax(-1)]
        # The manual's bound for a log-probability, whose `tanh` may round unlike that in the sum.
        self.cap_error = 2 * UNIT * abs(z.value.max(-1, keepdims=True)) if spec.softcap else 0
        self.distribution = Distribution(z, ties, slack, as_given=spec.kind == "Probs")

    def _project(self):
        arrays, vocab = self.arrays, self.vocab
        kernel = arrays["kernel"].T if self.spec.kind == "tied" else arrays["kernel"]
        self.hidden, self.kernel = exact(arrays["hidden"]), exact(kernel[:, :vocab])
        if self.spec.kind == "cosine":
            self.norm = _sqrt((self.hidden * self.hidden).sum(-1, keepdims=True))
            self.hidden = self.hidden / self.norm
        z = self.hidden @ self.kernel
        if self.spec.kind == "adapted":
            self.down, self.up = exact(arrays["down"]), exact(arrays["up"][:, :vocab])
            z += self.hidden @ self.down @ self.up
        if self.spec.kernel_scale:
            self.intermediates["kernel_scale"], z = z, z * arrays["kernel_scale"][:vocab]
        z = z + arrays["bias"][:vocab] if self.spec.bias else z
        return 0.5 * z if self.spec.kind == "subclass" else z

    def gradients(self, may_save_exp):
        spec, intermediates, actual = self.spec, self.intermediates, {}
        size, slope = self.distribution.gradient_size, exact(1)
        underflow = np.where(size > 0, np.clip(size, SMALLEST, NEGLIGIBLE), 0)
        gradient = self.distribution.gradient.add_error(underflow)
        # A scale's gradient comes from the saved exponentials too, if they are all that is kept.
        is_bfloat16 = spec.dtype == "bfloat16" and spec.kernel_dtype not in ("", "float32")
        rounded = gradient.add_error(
            2.0**-8 * size * (may_save_exp and is_bfloat16 and not spec.softcap)
        )
        if "temperature" in intermediates:
            slope = slope / self.temperature
            logits = intermediates["temperature"] / self.temperature
            actual["temperature"] = -_moment(rounded * slope, logits)
        if "softcap" in intermediates:
            tanh = (intermediates["softcap"] / spec.softcap).tanh()
            slope = slope * where((tanh.error == 0) & (tanh.value != 0), 0, 1 - tanh * tanh)
        if "scale" in intermediates:
            actual["scale"] = _moment(rounded * slope, intermediates["scale"]).sum()
            slope = slope * self.scale
        if spec.is_head:
            # The logits' gradient, a factor for each token and a device's partial sum may each be
            # rounded to the matmul's dtype.
            dtypes = [dtype for dtype in (spec.dtype, spec.kernel_dtype) if "float" in dtype]
            rounding = max(float(jnp.finfo(dtype).eps) / 2 for dtype in dtypes)
            gradient = gradient.add_error(3 * rounding * size)
        # What overflowed stays undecided, even where a soft-cap's slope is 0.
        gradient = where(np.isinf(gradient.error), _UNDECIDED, gradient * slope)
        if (
            "softcap" in intermediates
        ):  # Terms that cancel may each have worked out a `tanh` of their own.
            gradient = gradient.add_error(size * slope.error)
        if spec.kind == "Probs":
            probs = self.arrays["values"]
            return {"values": where(probs == 0, _UNDECIDED, gradient / probs)}
        if not spec.is_head:
            return actual | {"values": self._padded(gradient)}
        gradient = 0.5 * gradient if spec.kind == "subclass" else gradient
        actual["bias"] = self._padded(gradient.sum(0))
        if spec.kernel_scale:
            # It may be read off the kernel's gradient, whose terms are rounded before they cancel.
            uncancelled = gradient.error * (abs(self.hidden.value) @ abs(self.kernel.value))
            terms = (gradient * intermediates["kernel_scale"]).add_error(uncancelled)
            actual["kernel_scale"] = self._padded(terms.sum(0))
            gradient = gradient * self.arrays["kernel_scale"][: self.vocab]
        kernel = self._padded((gradient.T @ self.hidden).T)
        actual["kernel"] = kernel.T if spec.kind == "tied" else kernel
        actual["hidden"] = gradient @ self.kernel.T
        if spec.kind == "cosine":
            radial = (actual["hidden"] * self.hidden).sum(-1, keepdims=True)
            actual["hidden"] = (actual["hidden"] - self.hidden * radial) / self.norm
        if spec.kind == "adapted":
            actual["hidden"] += gradient @ self.up.T @ self.down.T
            actual["down"] = self.hidden.T @ (gradient @ self.up.T)
            actual["up"] = self._padded((gradient.T @ (self.hidden @ self.down)).T)
        return actual

    def _padded(self, x):
        widths = [(0, 0)] * (x.value.ndim - 1) + [(0, self.spec.padding)]
        return rearrange(lambda array: np.pad(array, widths), x)


_UNDECIDED = Bounded(np.zeros(()), np.full((), np.inf))


def _sqrt(x):
    value = np.sqrt(x.value)
    return Bounded(value, x.error / value + UNIT * value)


def _moment(gradient, logits):
    """Each row's `gradient . logits`, which may be summed about a shift of a nat or so."""
    return (gradient * logits).add_error(gradient.error).sum(-1)


def expected(case, inputs):
    with np.errstate(all="ignore"):
        inputs = {
            name: x if x.dtype == np.int32 else x.astype(np.float64) for name, x in inputs.items()
        }
        direction = inputs.pop("direction", None)
        outcome = _all_slices(case, inputs)
        if direction is not None:
            outcome.results["tangent"] = _tangent(case, inputs, direction, outcome.results)
        return outcome


def _tangent(case, inputs, direction, results):
    (name,) = case.transform.trained
    gradient = results[f"d {name}"]
    if case.transform.derivative == "jvp":
        return (results.pop(f"d {name}") * direction).sum()
    above, below = (
        _all_slices(case, inputs | {name: inputs[name] + step * direction}).results[f"d {name}"]
        for step in (_STEP, -_STEP)
    )
    value = (above.value - below.value) / (2 * _STEP)
    # The manual bounds second derivatives in norm. The direction moves a final logit by up to 4,
    # and the product rule has up to four terms.
    axes = -1 if case.specs["model"].kind != "Probs" else ()
    error = 16 * gradient.error.max(axes, keepdims=True) + 2e-5 * abs(value).max(-1, keepdims=True)
    # The difference is itself rounded, by 2**-29 of float32's error. Beside a logit of 1e9 the step
    # breaks ties that float32 keeps, and both sides are undecided.
    error = error + 2.0**-29 * (above.error + below.error) / (2 * _STEP)
    return Bounded(value, np.where(np.isnan(error), np.inf, error) + np.zeros_like(value))


def _all_slices(case, inputs):
    parts = [
        _one_slice(case, {name: x[i] if is_sliced(name, x) else x for name, x in inputs.items()})
        for i in range(case.slices)
    ]
    results = {}
    for name in parts[0].results:
        each = [part.results[name] for part in parts]
        array = name.removeprefix("d ")
        if name == "objective":
            results[name] = sum(each)
        elif array != name and not is_sliced(array, inputs[array]):
            results[name] = sum(each).stored_as(_dtype(case, array))
        else:
            results[name] = rearrange(lambda *arrays: np.stack(arrays), *each)
    return Expected(results, any(part.any_invalid for part in parts))


def _dtype(case, name):
    role, _, field = name.rpartition(".")
    if field in ("values", "hidden", "bias", "kernel"):
        return case.specs[role].kernel_dtype if field == "kernel" else case.specs[role].dtype
    return "float32"


def _one_slice(case, inputs):
    mask = inputs.get("mask", np.ones(case.tokens))
    targets = inputs.get("targets", np.zeros(case.tokens, np.int32))
    scored = (mask != 0) & (targets != -100)
    valid = scored & (mask == 1) & (targets >= 0) & (targets < case.vocab)
    for name in (name for name in inputs if name.startswith("ids")):
        valid &= ((inputs[name] >= -1) & (inputs[name] < case.vocab)).all(-1)
    tokens, models = _select(case, inputs, valid)
    if not models["model"].is_valid.all():
        valid[valid] = models["model"].is_valid
        tokens, models = _select(case, inputs, valid)
    invalid = scored & ~valid

    def spread(x, unscored=0.0, has_nan_gradient=np.nan):
        """From the valid tokens to all."""
        whole = exact(np.full((*case.tokens, *x.value.shape[1:]), unscored))
        whole.value[valid], whole.error[valid], whole.value[invalid] = (
            x.value,
            x.error,
            has_nan_gradient,
        )
        return whole

    results, terms, main = {}, [], models["model"].distribution
    for index, statistic in enumerate(case.statistics):
        value, backward = _statistic(statistic, index, tokens, models)
        if statistic.name == "TopK":
            ids = _top_ids(models["model"].raw, main.ties, statistic.k)
            results[f"TopK {index} ids"] = spread(ids, -1, -1)
        if case.function not in (*MEANS, "cross_entropy"):
            results[f"{statistic.name} {index}"] = spread(value)
        if statistic.in_loss:
            used = value[:, : max(statistic.k - 1, 1)].sum(-1) if value.value.ndim > 1 else value
            terms.append((used, backward))
    has_tally = case.has_targets and [x.name for x in case.statistics] != ["Candidates"]
    if case.function in LOSSES and has_tally:
        results["mean_nll"] = spread(_nll(models["model"].distribution, tokens["targets"])[0]).sum()
        results["mean_nll"] = results["mean_nll"] / scored.sum() if scored.any() else exact(np.nan)

    objective, gradients = _objective(case, inputs, tokens, models["model"].distribution, terms)
    if invalid.any() and terms:
        objective = exact(np.nan)
    results["objective"] = objective
    is_fused = case.function == "cross_entropy" or (
        case.function in LOSSES and case.mesh != "Explicit"
    )
    may_save_exp = case.backend == "hopper" or not is_fused
    for role, model in models.items() if case.transform.trained else ():
        gradients |= {f"{role}.{name}": x for name, x in model.gradients(may_save_exp).items()}
    gradients["custom_closure"] = sum(tokens["custom_closure_gradient"], exact(0))
    for name in case.transform.trained:
        gradient = gradients[name]
        if name.endswith("temperature"):
            gradient = spread(gradient).sum(tuple(range(inputs[name].ndim, len(case.tokens))))
        elif is_sliced(name, inputs[name]):
            gradient = spread(gradient)
        # The manual gives no gradient for an objective that is not finite.
        is_decided = np.isfinite(objective.value + objective.error)
        results[f"d {name}"] = where(is_decided, gradient.stored_as(_dtype(case, name)), _UNDECIDED)
    return Expected(results, bool(invalid.any() and terms))


def _select(case, inputs, chosen):
    """The chosen tokens' inputs, with one token axis, and their models."""
    tokens = {"targets": np.zeros(chosen.sum(), np.int32), "custom_closure_gradient": []}
    for name, x in inputs.items():
        if name.endswith("temperature"):
            x = np.broadcast_to(x.reshape(x.shape + (1,) * (chosen.ndim - x.ndim)), chosen.shape)
        tokens[name] = x[chosen] if is_sliced(name, x) else x
    arrays = collections.defaultdict(dict)
    for name, x in tokens.items():
        role, _, field = name.rpartition(".")
        arrays[role][field] = x
    return tokens, {
        role: Model(spec, arrays[role], case.vocab, tokens["targets"])
        for role, spec in case.specs.items()
    }


def _objective(case, inputs, tokens, model, terms):
    """The scalar that is differentiated, and the gradients of what is not part of a prediction."""
    if case.label_smoothing:
        terms = [_scaled(1 - case.label_smoothing, *terms[0])]
        terms.append(_scaled(case.label_smoothing, *_uniform_nll(model)))
    if case.z_loss:
        terms.append(_scaled(case.z_loss, *_squared(*_log_sum_exp(model))))
    total = sum((value for value, _ in terms), exact(np.zeros(len(model.rows))))
    if case.function not in (*MEANS, *LOSSES):
        for _, backward in terms:
            backward(exact(tokens["cotangent"])[:, None])
        return (total * tokens["cotangent"]).sum(), {}

    losses, slope = total, 1
    if case.function == "token_loss":
        tanh = total.tanh()
        losses = tokens["argument"] * total + inputs["closure"] * tanh
        slope = tokens["argument"] + inputs["closure"] * (1 - tanh * tanh)
    weights = exact(tokens.get("weights", np.ones(len(model.rows))))
    denominator = exact(inputs["denominator"]) if case.has_denominator else weights.sum()
    is_empty = denominator.value == 0
    factor = exact(inputs["gain"]) / where(is_empty, 1, denominator)
    objective = (weights * losses).sum() * factor
    for _, backward in terms:
        backward((weights * factor * slope)[:, None])
    gradients = {"weights": losses * factor}
    if not case.has_denominator:
        gradients["weights"] = where(
            is_empty, _UNDECIDED, losses * factor - objective / denominator
        )
    if case.function == "token_loss":
        gradients["argument"] = weights * factor * total
        gradients["closure"] = (weights * factor * tanh).sum()
    if not np.isfinite(losses.value + losses.error).all():
        # A weight of 0 hides an infinite loss, whose gradient the manual does not give.
        objective = objective.add_error(np.inf if np.isfinite(objective.value) else 0)
    if np.isnan(objective.value):  # Infinities of both signs met.
        objective = _UNDECIDED
    return exact(np.nan) if is_empty and case.function in MEANS else objective, gradients


def _scaled(factor, value, backward):
    return factor * value, lambda cotangent: backward(factor * cotangent)


def _entropy(p):
    def backward(cotangent):
        p.add_for_log_probs(-cotangent * p.probs * (p.log_probs + 1))
        p.gradient_size += abs(cotangent.value * p.probs.value)  # `log p + 1` can itself cancel.

    return -(p.probs * p.log_probs).sum(-1), backward


def _squared(value, backward):
    return value * value, lambda cotangent: backward(2 * value[:, None] * cotangent)


def _statistic(statistic, index, tokens, models):
    """Its value, and a function that adds its gradient for a `(tokens, 1)` cotangent."""
    p = models["model"].distribution
    q = models["reference"].distribution if "reference" in models else None
    match statistic.name:
        case "NLL":
            return _nll(p, tokens["targets"])
        case "Entropy":
            return _entropy(p)
        case "LogSumExp":
            return _log_sum_exp(p)
        case "LogProbs":
            ids = tokens[f"ids{index}"]
            counts = (ids[:, : max(statistic.k - 1, 1), None] == np.arange(p.ties.shape[1])).sum(1)
            value = p.log_probs[p.rows[:, None], ids].add_error(models["model"].cap_error)
            return where(ids == -1, -np.inf, value), lambda c: p.add_for_log_probs(c * counts)
        case "Candidates":
            return _candidate_nll(p, tokens["targets"], tokens[f"ids{index}"])
        case "KL":
            pair = (p, q) if statistic.reverse else (q, p)
            return _tempered(_kl, *pair, statistic.temperature)
        case "JSD":
            return _tempered(functools.partial(_jsd, statistic.beta), q, p, statistic.temperature)
        case "Custom":
            value, backward = _collisions(p, q, tokens["argument"][:, None])
            if not statistic.has_closure:
                return value, backward

            def backward_with_closure(cotangent):
                tokens["custom_closure_gradient"].append((cotangent[:, 0] * value).sum())
                backward(cotangent * tokens["custom_closure"])

            return value * tokens["custom_closure"], backward_with_closure
        case "Correct":
            # A soft-cap keeps the order, though it makes ties of far logits even in float64.
            top = _top_ids(models["model"].raw, p.ties, 1)[:, 0]
            return exact(top.value == tokens["targets"]).add_error(np.minimum(top.error, 1)), None
        case "MaxLogit":
            return _sorted(p.logits, 1)[:, 0].add_error(p.slack), None
    return _sorted(p.log_probs, statistic.k).add_error(models["model"].cap_error), None


def _nll(p, targets):
    def backward(cotangent):
        is_target = np.arange(p.ties.shape[1]) == targets[:, None]
        if p.as_given:
            return p.add(-cotangent * is_target)
        others = p.accurate_log_probs.expm1()
        others = others.add_error(abs(others.value) * p.slack[:, None])
        return p.add(cotangent * where(is_target, others, p.probs))

    return -p.accurate_log_probs[p.rows, targets], backward


def _candidate_nll(p, targets, ids):
    is_listed = (np.column_stack([targets, ids])[..., None] == np.arange(p.ties.shape[1])).any(1)
    restricted = Distribution(
        where(is_listed, p.logits, -np.inf), np.where(is_listed, p.ties, np.nan), p.slack
    )
    value, backward = _nll(restricted, targets)

    def backward_to_logits(cotangent):
        backward(cotangent)
        p.add_from(restricted, 1)

    # The manual does not say what a set of only -inf logits gives.
    is_empty = np.isinf(restricted.logits.value.max(-1, initial=-np.inf))
    return where(is_empty, _UNDECIDED, value), backward_to_logits


def _uniform_nll(p):
    uniform = np.full(p.ties.shape, 1 / p.ties.shape[1])
    # The manual's formula is `lse - mean(z)`, which cancels when the logits are far from 0.
    value = p.log_sum_exp - p.logits.sum(-1) * uniform[:, 0]
    return value, lambda cotangent: p.add_for_log_probs(-cotangent * uniform)


def _log_sum_exp(p):
    return p.log_sum_exp, lambda cotangent: None if p.as_given else p.add(cotangent * p.probs)


def _tempered(divergence, a, b, temperature):
    pair = a.at_temperature(temperature), b.at_temperature(temperature)
    value, backward = divergence(*pair)

    def through_temperature(cotangent):
        backward(cotangent)
        a.add_from(pair[0], temperature)
        b.add_from(pair[1], temperature)

    return value, through_temperature


def _kl(a, b):
    ratio = where(a.probs.value == 0, 0, a.log_probs - b.log_probs)
    # A probability that only underflows to 0 may or may not count against a true 0.
    is_tiny = (a.probs.value < NEGLIGIBLE) & np.isfinite(a.logits.value)
    terms = where(is_tiny & np.isinf(b.logits.value), _UNDECIDED, a.probs * ratio)

    def backward(cotangent):
        # The cotangent may meet the ratio before the probability does, and overflow.
        overflow = where(np.isinf((cotangent * ratio).error), _UNDECIDED, 0)
        a.add_for_log_probs(cotangent * (terms + a.probs) + overflow)
        b.add_for_log_probs(-cotangent * a.probs)

    # The ratios may be summed before they are normalised, which overflows near float32's limit.
    overflows = np.isinf(ratio.sum(-1).error)
    return where(overflows, _UNDECIDED, terms.sum(-1)), backward


def _jsd(beta, a, b):
    mixture = (beta * a.probs + (1 - beta) * b.probs).log()
    # A probability is at most `1 / share` of the mixture, which bounds a faint column's term.
    sides = []
    for share, side in [(beta, a), (1 - beta, b)]:
        tiny = exact(0).add_error(side.probs.value * 1e3)
        term = side.probs * (side.log_probs - mixture)
        sides.append((side, share * where(side.probs.value < 1e3 * NEGLIGIBLE, tiny, term)))

    def backward(cotangent):
        for side, term in sides:
            side.add_for_log_probs(cotangent * term.add_error(UNIT * side.probs.value))

    return sum(term for _, term in sides).sum(-1), backward


def _collisions(p, q, weight):
    own, shared = weight * (2 * p.log_probs).exp(), (p.log_probs + q.log_probs).exp()

    def backward(cotangent):
        p.add_for_log_probs(cotangent * (2 * own + shared))
        q.add_for_log_probs(cotangent * shared)

    return (own + shared).sum(-1), backward


def _sorted(x, k):
    """The largest `k` of each row, whichever columns they come from."""
    value, high, low = (
        -np.sort(-bound, -1)[:, :k] for bound in (x.value, x.value + x.error, x.value - x.error)
    )
    return Bounded(value, np.where(np.isinf(value), 0, np.maximum(high - value, value - low)))


def _top_ids(logits, ties, k):
    """An id is undecided where rounding could swap it with another."""
    ids, rows = np.argsort(-logits.value, -1, kind="stable")[:, :k], np.arange(len(ties))
    undecided = np.zeros(ids.shape, bool)
    for rank, column in enumerate(ids.T):
        own = logits[rows, column][:, None]
        reach = logits.error + own.error
        is_near = abs(logits.value - own.value) < reach
        is_near |= np.isinf(reach) & np.isinf(own.value)
        undecided[:, rank] = (is_near & (ties != ties[rows, column][:, None])).any(-1)
    return exact(ids).add_error(np.where(undecided, np.inf, 0))
