"""The one part of jppl that knows about meshes."""

from jppl._sharding.arrays import look_up, replicate, scatter_sum, shard_like, stack, take_from_rows
from jppl._sharding.axes import get_unreduced_axes, stack_devices, use_mesh_of
from jppl._sharding.choice import choose_placement
from jppl._sharding.placement import Placement

__all__ = [
    "Placement",
    "choose_placement",
    "get_unreduced_axes",
    "look_up",
    "replicate",
    "scatter_sum",
    "shard_like",
    "stack",
    "stack_devices",
    "take_from_rows",
    "use_mesh_of",
]
