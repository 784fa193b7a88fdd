"""Decides from the mesh and the inputs' types how the work is split."""

import math
from collections.abc import Iterable, Sequence

from jax import Array, lax
from jax.sharding import AbstractMesh

from jppl._predictions import Prediction
from jppl._sharding.axes import (
    Axes,
    get_axis_names,
    get_explicit_axes,
    get_mesh,
    is_bound,
    is_tracked,
)
from jppl._sharding.placement import Placement
from jppl._validation.varying import get_varying_axes


def choose_placement(
    predictions: Sequence[Prediction],
    targets: Array | None,
    mask: Array | None,
    full_row_statistic: str | None,
) -> Placement:
    """`full_row_statistic` names any statistic that cannot work on a vocabulary shard."""
    mesh = get_mesh((predictions, targets, mask))
    shape = predictions[0].token_shape
    if mesh.empty and all(prediction.vocab_axis is None for prediction in predictions):
        return Placement(mesh, (), ((),) * len(shape), (), (), is_auto_partitioned=False)
    named = _get_vocab_axes(predictions, mesh)
    outer_vocab = tuple(a for a in named if a in mesh.manual_axes or a not in mesh.axis_names)
    for prediction in predictions:
        _check_shards(prediction, targets, mask, outer_vocab)
    if full_row_statistic and outer_vocab:
        raise ValueError(
            f"`{full_row_statistic}` needs full rows of logits, but `vocab_axis` splits them over "
            f"{outer_vocab}. Call it under `jit`, outside the mapped function; or gather the "
            "columns first, and leave `vocab_axis` out."
        )

    arrays = [pair for prediction in predictions for pair in prediction.arrays().values()]
    widths = {prediction.width for prediction in predictions}
    may_split = len(widths) == 1 and not full_row_statistic
    vocab_shardings = [
        get_explicit_axes(x, layout.vocab) for layout, x in arrays if layout.vocab and may_split
    ]
    tokens: list[Axes] = [()] * len(shape)
    claimed: set[str] = set()

    def claim_axes(axes: Iterable[str]) -> Axes:
        free = tuple(a for a in axes if a not in claimed)
        claimed.update(free)
        return free

    def follow_sharding(per_token: Iterable[Array]) -> None:
        for x in per_token:
            for i in range(len(shape)):
                tokens[i] = tokens[i] or claim_axes(get_explicit_axes(x, i))

    # Explicit axes: follow `vocab_axis`, and then the largest arrays. Any other axis that splits
    # both the tokens and a kernel's columns is FSDP. The targets may use what is left.
    vocab = claim_axes(next((axes for axes in vocab_shardings if set(axes) & set(named)), ()))
    follow_sharding(
        x for layout, x in sorted(arrays, key=lambda a: not a[0].vocab) if layout.per_token
    )
    for axes in vocab_shardings:
        vocab = vocab or claim_axes(axes)
    follow_sharding(x for x in (targets, mask) if x is not None)

    # Auto axes: the inputs' sharding cannot be read. Stored logits are left to the compiler,
    # which knows it. A head's tokens are split over the axes that divide them.
    auto = tuple(a for a in mesh.auto_axes if mesh.shape[a] > 1)
    is_auto_partitioned = bool(auto) and all(
        prediction._is_materialized for prediction in predictions
    )
    if auto and not is_auto_partitioned:
        hinted = tuple(a for a in named if a in auto)
        if may_split and min(widths) % _count_devices(mesh, vocab + hinted) == 0:
            vocab += claim_axes(hinted)
        for axis in claim_axes(auto):
            for i, length in enumerate(shape):
                if length % _count_devices(mesh, (*tokens[i], axis)) == 0:
                    tokens[i] += (axis,)
                    break
    inner = [a for a in mesh.explicit_axes if a in claimed]
    inner += mesh.auto_axes if auto and not is_auto_partitioned else ()
    return Placement(mesh, tuple(inner), tuple(tokens), vocab, outer_vocab, is_auto_partitioned)


def _count_devices(mesh: AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[a] for a in axes)


def _get_vocab_axes(predictions: Sequence[Prediction], mesh: AbstractMesh) -> Axes:
    """The `vocab_axis` names. With no mesh at all they are ignored: the arrays are not split."""
    declared_axes = [get_axis_names(prediction.vocab_axis) for prediction in predictions]
    known = tuple(a for a in max(declared_axes, key=len) if a in mesh.axis_names or is_bound(a))
    for axes in declared_axes:
        if not mesh.empty and (
            unknown := [a for a in axes if a not in mesh.shape and not is_bound(a)]
        ):
            raise ValueError(
                f"`vocab_axis` has {unknown[0]!r}, but the mesh's axes are {mesh.axis_names}. "
                "Name the axis that splits the vocabulary."
            )
    if any(map(is_bound, known)) and (
        len(set(declared_axes)) > 1 or len({prediction.width for prediction in predictions}) > 1
    ):
        raise ValueError("All the predictions need the same `vocab_axis` and shard width.")
    return known


def _check_shards(
    prediction: Prediction, targets: Array | None, mask: Array | None, vocab: Axes
) -> None:
    """Reject what the types show to be a shard mistaken for a whole vocabulary, or the reverse."""
    arrays = prediction.arrays().values()
    columns = [x for layout, x in arrays if layout.vocab]
    if targets is not None:
        name, rows = "targets", [targets]
    elif mask is not None:
        name, rows = "mask", [mask, *(x for layout, x in arrays if not layout.vocab)]
    else:
        name, rows = "hidden", [x for layout, x in arrays if layout.per_token]
    for axis in sorted(get_varying_axes(columns) - get_varying_axes(rows) - set(vocab)):
        if lax.axis_size(axis) > 1:
            raise ValueError(
                f"The prediction differs along mesh axis {axis!r} and the tokens do not, so it "
                "looks like a vocabulary shard. Only if each device holds a part of the columns, "
                f"pass `vocab_axis={axis!r}`. If you gathered them, each holds them all: use "
                "`jax.lax.all_gather(..., to='invarying')` and no `vocab_axis`. If the devices "
                "hold full rows that differ, say so with "
                f"`jax.lax.pcast({name}, {axis!r}, to='varying')`."
            )
    for axis in vocab:
        is_replicated = any(axis not in get_varying_axes(x) for x in columns)
        if is_replicated and is_tracked(axis) and lax.axis_size(axis) > 1:
            raise ValueError(
                f"`vocab_axis` has {axis!r}, but the prediction's columns are the same along "
                "it. Split them over that axis in `in_specs`, or leave `vocab_axis` out."
            )
