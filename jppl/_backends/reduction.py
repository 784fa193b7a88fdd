"""The softmax's functions, applied to all of a call's distributions and statistics together."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jppl._backends.elementary import TOKEN_OPS
from jppl._backends.interface import Inputs, Partials
from jppl._predictions import LogitTransform
from jppl._stats import softmax
from jppl._stats.softmax import SoftmaxPartials, Tile
from jppl._stats.statistic import MAIN, Access, Distribution
from jppl._stats.tile import Columns, Ops

Shifts = dict[Distribution, Array]


def get_transforms(inputs: Inputs) -> dict[Distribution, LogitTransform]:
    """Each distribution that a statistic reads, with its transform."""
    transforms = {}
    for statistic in inputs.statistics.values():
        for index, temperature in statistic.get_distributions():
            transform = inputs.transforms[index]
            # `Probs` are always reduced as given, since only that sum shows them to be valid.
            if temperature == 1 or transform.is_normalized:
                transforms[Distribution(index)] = transform
            if temperature != 1:
                transforms[Distribution(index, temperature)] = transform.apply_temperature(
                    temperature
                )
    return dict(sorted(transforms.items(), key=lambda item: item[0]))


def select_statistics(inputs: Inputs, indices: Iterable[int]) -> Inputs:
    return inputs._replace(statistics={i: inputs.statistics[i] for i in indices})


def has_access(inputs: Inputs, *accesses: Access) -> bool:
    return any(statistic.access in accesses for statistic in inputs.statistics.values())


def needs_sum(inputs: Inputs) -> bool:
    return any(x.needs_sum for x in inputs.statistics.values()) or any(
        x.is_normalized for x in inputs.transforms
    )


def reduce_tiles(
    inputs: Inputs,
    raw_logits: Sequence[Array],
    columns: Columns,
    ops: Ops,
    shifts: Shifts | None = None,
    streaming_only: bool = False,
) -> tuple[Partials, dict[Distribution, Tile]]:
    """Reduce one tile of each prediction, at its maximum unless `shifts` are given."""
    tiles = {
        key: softmax.reduce_tile(
            raw_logits[key.prediction_index],
            columns if key == MAIN else columns._replace(targets=None),
            transform,
            ops,
            shifts[key] if shifts else None,
            needs_sum(inputs),
        )
        for key, transform in get_transforms(inputs).items()
    }
    statistics = {
        i: None
        if streaming_only and statistic.access is not Access.STREAMING
        else statistic.reduce_tile(*[tiles[key] for key in statistic.get_distributions()])
        for i, statistic in inputs.statistics.items()
    }
    return Partials({key: tile.partials for key, tile in tiles.items()}, statistics), tiles


def rescale_partials(
    inputs: Inputs, partials: Partials, shifts: Shifts, ops: Ops = TOKEN_OPS
) -> Partials:
    softmaxes, rescalings = {}, {}
    for key, transform in get_transforms(inputs).items():
        softmaxes[key], rescalings[key] = softmax.rescale_partials(
            partials.softmaxes[key], shifts[key], transform, ops
        )
    statistics = {
        i: x.rescale(partials.statistics[i], *[rescalings[key] for key in x.get_distributions()])
        for i, x in inputs.statistics.items()
    }
    return Partials(softmaxes, statistics)


def combine_partials(inputs: Inputs, first: Partials, second: Partials) -> Partials:
    """Merge two streaming partials that have the same shift."""
    softmaxes = {
        key: SoftmaxPartials(x.shift, *jax.tree.map(jnp.add, x[1:], second.softmaxes[key][1:]))
        for key, x in first.softmaxes.items()
    }
    statistics = {
        i: jax.tree.map(x.combine, first.statistics[i], second.statistics[i])
        for i, x in inputs.statistics.items()
    }
    return Partials(softmaxes, statistics)


def merge_partials(inputs: Inputs, stacked: Partials) -> Partials:
    """Merge the partials of disjoint columns, stacked on axis 0: those of tiles, or of shards."""
    shifts = {key: x.shift.max(0) for key, x in stacked.softmaxes.items()}
    stacked = jax.vmap(lambda partials: rescale_partials(inputs, partials, shifts))(stacked)
    softmaxes = {
        key: SoftmaxPartials(shifts[key], *jax.tree.map(lambda x: x.sum(0), partials[1:]))
        for key, partials in stacked.softmaxes.items()
    }
    statistics = {
        i: None if x is None else inputs.statistics[i].merge(x)
        for i, x in stacked.statistics.items()
    }
    return Partials(softmaxes, statistics)
