"""Draws what is fixed when a program is compiled: predictions, options, sizes and transforms."""

import dataclasses

import numpy as np

from support import BACKENDS

PER_TOKEN_FUNCTIONS = {
    "token_nll": "NLL",
    "token_entropy": "Entropy",
    "token_correct": "Correct",
    "token_kl": "KL",
}
MEANS = ("perplexity", "tally")
LOSSES = ("cross_entropy", "token_loss")
DIFFERENTIABLE = ("NLL", "Entropy", "LogSumExp", "LogProbs", "KL", "JSD", "Custom", "Candidates")
STATISTICS = (*DIFFERENTIABLE, "Correct", "MaxLogit", "TopK")
SHARD_MAPS = ("shard_map", "unchecked shard_map")
# A low-rank adapter, a subclass of `Head` that halves its logits, and a head that normalises.
CUSTOM_KINDS = ("adapted", "subclass", "cosine")
KERNEL_STATISTICS = ("NLL", "Entropy", "LogSumExp", "Correct", "MaxLogit")
SLICES = 2  # A mapped call has this many slices of the batch, and a mesh this many rows.


@dataclasses.dataclass(frozen=True)
class PredictionSpec:
    kind: str  # "array", "Logits", "Probs", "Head", "tied", or one of `CUSTOM_KINDS`.
    dtype: str
    kernel_dtype: str = ""
    hidden_size: int = 0
    padding: int = 0
    bias: bool = False
    kernel_scale: bool = False
    scale: float | str | None = None  # A number, or "array".
    softcap: float | None = None
    temperature: float | int | None = None  # A number, or how many token axes the array has.

    @property
    def is_head(self):
        return self.kind in ("Head", "tied", *CUSTOM_KINDS)

    @property
    def main_array(self):
        return "hidden" if self.is_head else "values"

    @property
    def float_arrays(self):
        present = {
            self.main_array: True,
            "kernel": self.is_head and "float" in self.kernel_dtype,
            "down": self.kind == "adapted",
            "up": self.kind == "adapted",
            "bias": self.bias,
            "kernel_scale": self.kernel_scale,
            "scale": self.scale == "array",
            "temperature": isinstance(self.temperature, int),
        }
        return [name for name in present if present[name]]


@dataclasses.dataclass(frozen=True)
class Statistic:
    name: str
    in_loss: bool  # Otherwise it is only logged.
    k: int = 1
    reverse: bool = False
    beta: float = 0.5
    temperature: float = 1.0
    has_closure: bool = False  # Whether a `Custom` closes over a traced value.


@dataclasses.dataclass(frozen=True)
class Transform:
    derivative: str | None  # "grad", "grad inside" (the mapping), "jvp" or "jvp of grad".
    trained: tuple[str, ...]  # Such as "model.kernel" or "weights".
    checkpoint: bool


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    function: str
    statistics: tuple[Statistic, ...]
    specs: dict[str, PredictionSpec]  # The "model", and perhaps a "reference".
    tokens: tuple[int, ...]
    vocab: int
    mask_dtype: str | None
    has_targets: bool
    weighted: bool
    has_denominator: bool
    label_smoothing: float
    z_loss: float
    mapping: str | None  # "vmap", "scan" or one of `SHARD_MAPS`.
    mesh: str | None  # "Explicit" or "Auto".
    vocab_shards: int
    backend: str
    optimised: bool
    transform: Transform | None = None
    traced_before: tuple[Transform, ...] = ()  # These warm JAX's caches at the same shapes.
    argument_dtype: str | None = None  # Of one more argument of `fn`: "bool", "int64" or "key".
    scales_fn: bool = False  # Whether the loss scale is inside `fn`.
    vmap_axis: int = 0
    unmapped: tuple[str, ...] = ()  # `vmap`'s members share the inputs whose names start so.

    @property
    def slices(self):
        return SLICES if self.mapping else 1

    @property
    def has_custom_closure(self):
        return any(statistic.has_closure for statistic in self.statistics)

    @property
    def trains_custom_closure(self):
        transforms = self.transform, *self.traced_before
        return self.has_custom_closure and any("custom_closure" in x.trained for x in transforms)

    @property
    def expected_errors(self):
        """Words from each error that the manual lists for this case."""
        derivative, split = self.transform.derivative or "", self.vocab_shards > 1
        full_rows = any(statistic.name in ("JSD", "Custom") for statistic in self.statistics)
        has_head = any(spec.is_head for spec in self.specs.values())
        closes_over = self.function == "token_loss" and self.mesh == "Explicit"
        in_reverse = has_head and (self.function not in LOSSES or closes_over)
        listed = {
            "forward-mode": "jvp" in derivative and in_reverse,
            "check_vma=False": split and self.mapping == "unchecked shard_map" and derivative,
            "closes over": self.mapping == "shard_map" and self.trains_custom_closure and has_head,
            "close over a traced": self.mesh == "Explicit" and self.has_custom_closure,
            "needs full rows": split and self.mapping in SHARD_MAPS and full_rows,
        }
        return [words for words in listed if listed[words]]


class Sampler:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def maybe(self, probability, *options):
        return self.pick(*options) if self.chance(probability) else None


def draw_case(seed):
    sampler = Sampler(seed)
    many = ("token_stats", "token_loss") * 4
    function = sampler.pick(
        *PER_TOKEN_FUNCTIONS, *MEANS, "token_nll", *["cross_entropy"] * 3, *many
    )
    mapping = sampler.maybe(0.4, "vmap", "vmap", "scan", "scan", "shard_map", *SHARD_MAPS)
    if mapping in SHARD_MAPS:
        mesh = sampler.pick("Explicit", "Auto")
    else:
        mesh = sampler.maybe(0.2, "Explicit", "Auto")
    vocab_shards = sampler.pick(1, 2, 4) if mesh else 1
    backend = sampler.pick(*BACKENDS, *["hopper"] * (function != "token_kl"))
    tokens, width = _draw_sizes(sampler, is_large=backend == "default" and sampler.chance(0.3))
    width = min(width, 700) if backend == "hopper" else width  # The interpreter is slow.
    if mesh and mapping not in SHARD_MAPS:
        tokens = (-(-tokens[0] // SLICES) * SLICES, *tokens[1:])
    width = -(-width // vocab_shards) * vocab_shards

    kinds = ["array", "Logits", "Logits", "Probs", "Head", "Head", "Head", "tied", *CUSTOM_KINDS]
    padding = (sampler.maybe(0.3, 1, 7, width // 2 + 1) or 0) if width > 8 else 0
    if padding or (vocab_shards > 1 and mapping in SHARD_MAPS):
        kinds.remove("array")
    if padding:
        kinds.remove("Probs")
    kinds = ["Head", "tied"] if backend == "hopper" else kinds
    vocab = width - padding
    statistics = _draw_statistics(sampler, function, vocab, backend == "hopper")
    names = {statistic.name for statistic in statistics}
    roles = ["model", "reference"] if names & {"KL", "JSD", "Custom"} else ["model"]
    is_loss, is_smoothed = function in LOSSES, function == "cross_entropy"
    case = Case(
        seed=seed,
        function=function,
        statistics=statistics,
        specs={
            role: _draw_prediction(sampler, sampler.pick(*kinds), padding, len(tokens))
            for role in roles
        },
        tokens=tokens,
        vocab=vocab,
        mask_dtype=sampler.maybe(0.8, "bool", "bool", "int32", "float32"),
        has_targets=bool(names & {"NLL", "Correct", "Candidates"})
        or (function in many and sampler.chance(0.5)),
        weighted=is_loss and sampler.chance(0.5),
        has_denominator=is_loss and sampler.chance(0.5),
        label_smoothing=sampler.pick(0.0, 0.0, 0.1) if is_smoothed else 0.0,
        z_loss=sampler.pick(0.0, 0.0, 1e-4) if is_smoothed else 0.0,
        mapping=mapping,
        mesh=mesh,
        vocab_shards=vocab_shards,
        backend=backend,
        optimised=sampler.chance(0.25),
        argument_dtype=sampler.maybe(0.5, "bool", "int64", "key")
        if function == "token_loss"
        else None,
        scales_fn=function == "token_loss" and sampler.chance(0.3),
    )
    for role, spec in case.specs.items():
        if backend == "hopper":
            changes = {"dtype": "bfloat16", "kernel_dtype": "bfloat16", "kernel_scale": False}
            case.specs[role] = dataclasses.replace(spec, **changes)
    transform = _draw_transform(sampler, case)
    history = ()
    if transform.derivative in ("grad", "grad inside") and sampler.chance(0.3):
        same, fewer = transform.trained, transform.trained[:1]
        history = tuple(Transform("grad", trained, False) for trained in (same, fewer))
    case = dataclasses.replace(case, transform=transform, traced_before=history)
    if mapping != "vmap":
        return case
    starts = ("model", "reference", "targets", "mask", "weights", "argument", "flags", "ids")
    fixed = [x for x in starts if not any(name.startswith(x) for name in transform.trained)]
    share = sampler.pick(0, 0.5, 1)
    unmapped = tuple(x for x in fixed if sampler.chance(share))
    return dataclasses.replace(case, vmap_axis=sampler.pick(0, 1), unmapped=unmapped)


def _draw_sizes(sampler, is_large):
    """Sizes at and beside powers of two, where the tile thresholds lie, and primes between."""

    def draw_near_power(low, high):
        if sampler.chance(0.5):
            return max(2 ** int(sampler.rng.integers(low, high + 1)) + sampler.pick(-1, 0, 1), 1)
        return int(2 ** sampler.rng.uniform(low, high))

    if is_large:
        width = draw_near_power(6, 15)
        count = draw_near_power(17, 21) // width + sampler.pick(0, 1)
    else:
        count, width = (
            draw_near_power(0, 7),
            draw_near_power(*sampler.pick((1, 7), (7, 11), (7, 12))),
        )
    batch = sampler.pick(None, 1, 2, 3, 5)
    return ((count,) if batch is None else (batch, -(-count // batch))), max(width, 2)


def _draw_statistics(sampler, function, vocab, uses_kernel):
    if function not in ("token_stats", "token_loss"):
        name = PER_TOKEN_FUNCTIONS.get(function, "NLL")
        return (Statistic(name, name in DIFFERENTIABLE),)
    choices = KERNEL_STATISTICS if uses_kernel else (*STATISTICS, *["Custom"] * 4)
    names = [sampler.pick("NLL", *choices) for _ in range(sampler.pick(1, 1, 2, 2, 3, 5))]
    if function == "token_loss" and names[0] not in DIFFERENTIABLE:
        names.insert(0, sampler.pick(*(name for name in choices if name in DIFFERENTIABLE)))
    return tuple(
        Statistic(
            name,
            in_loss=name in DIFFERENTIABLE and (index == 0 or sampler.chance(0.7)),
            k=min(sampler.pick(1, 2, 5, 17), vocab)
            if name in ("TopK", "LogProbs", "Candidates")
            else 1,
            reverse=name == "KL" and sampler.chance(0.5),
            beta=sampler.pick(0.5, 0.1, 0.75, 1e-6) if name == "JSD" else 0.5,
            temperature=sampler.pick(1.0, 1.0, 2.0, 0.7) if name in ("KL", "JSD") else 1.0,
            has_closure=name == "Custom" and sampler.chance(0.8),
        )
        for index, name in enumerate(names)
    )


def _draw_prediction(sampler, kind, padding, token_axes):
    spec = PredictionSpec(kind, sampler.pick(*["float32"] * 4, "bfloat16", "bfloat16", "float16"))
    if kind in ("array", "Probs"):
        return spec
    spec = dataclasses.replace(
        spec,
        padding=padding,
        scale=sampler.maybe(0.4, 0.7, 1 / 0.7, "array", "array"),
        softcap=sampler.maybe(0.25, 2.0, 30.0, 30.0),
        temperature=sampler.maybe(0.3, 0.7, 2.0, *range(token_axes + 1)),
    )
    if not spec.is_head:
        return spec
    quantised = () if kind in CUSTOM_KINDS else ("int8", "int4")
    kernel_dtype = sampler.maybe(0.3, *quantised, "float32", "bfloat16") or spec.dtype
    return dataclasses.replace(
        spec,
        kernel_dtype=kernel_dtype,
        hidden_size=sampler.pick(3, 8, 16, 23, 64),
        bias=sampler.chance(0.5),
        kernel_scale="int" in kernel_dtype or (kind not in CUSTOM_KINDS and sampler.chance(0.1)),
    )


def _draw_transform(sampler, case):
    model, checkpoint = case.specs["model"], sampler.chance(0.25)
    if not any(statistic.in_loss for statistic in case.statistics) or sampler.chance(0.2):
        return Transform(None, (), checkpoint)
    if sampler.chance(0.15) and model.dtype == "float32":
        return Transform(
            sampler.pick("jvp", "jvp of grad"), (f"model.{model.main_array}",), checkpoint
        )
    names = [f"{role}.{name}" for role, spec in case.specs.items() for name in spec.float_arrays]
    names += ["weights"] * case.weighted + ["argument", "closure"] * (case.function == "token_loss")
    share = sampler.pick(0.3, 0.6, 1)
    trained = tuple(name for name in names if sampler.chance(share)) or (names[0],)
    if any(x.has_closure and x.in_loss for x in case.statistics) and sampler.chance(0.8):
        trained += ("custom_closure",)
    inside = case.mapping in ("vmap", "scan") and sampler.chance(0.4)
    return Transform("grad inside" if inside else "grad", trained, checkpoint)
