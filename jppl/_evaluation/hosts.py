"""Moves data between the hosts and a mesh, and among the hosts."""

import contextlib
import functools
import json
import operator
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array, NamedSharding, P, lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh

_DATA_AXES = ("data", "batch", "fsdp")  # Under FSDP, these shard both the batch and the parameters.


class _RemoteError(ValueError):
    """Another process has raised, and has notified every process."""


class Hosts:
    """The processes of a mesh, or with no mesh this process alone.

    Batches are transferred sharded over every device, so that each row belongs to one host.
    """

    def __init__(self, mesh: Mesh | None, params: Any = None) -> None:
        if not isinstance(mesh, Mesh | None):
            raise ValueError(f"`mesh` is {mesh!r}; expected the result of `jax.make_mesh`.")
        self.mesh, self.axes = mesh, () if mesh is None else mesh.axis_names
        self.is_distributed = mesh is not None and mesh.is_multi_process
        self.device_count = 1 if mesh is None else len(mesh.local_devices)
        specs = (getattr(getattr(x, "sharding", None), "spec", ()) for x in jax.tree.leaves(params))
        used = jax.tree.leaves(list(map(tuple, specs)))
        self.batch_axes = tuple(a for a in self.axes if a in _DATA_AXES or a not in used)

    def set_mesh(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def round_up_rows(self, row_count: int) -> int:
        return -(-row_count // self.device_count) * self.device_count

    def put_weights(self, x: Any) -> Array:
        """Transfer an array to the mesh, unless it is there already."""
        if self.mesh is None:
            return x if isinstance(x, Array) else jax.device_put(x)
        devices = list(self.mesh.devices.flat)
        if isinstance(x, Array) and x.sharding.device_set == set(devices):
            source: Any = x.sharding
            if not isinstance(source, NamedSharding) or list(source.mesh.devices.flat) == devices:
                return x
            # All the arrays of a program must list their devices in the same order.
            grid = self.mesh.devices.reshape(source.mesh.axis_sizes)
            with jax.set_mesh(None):
                mesh = Mesh(grid, source.mesh.axis_names, source.mesh.axis_types)
                return jax.device_put(x, NamedSharding(mesh, source.spec))
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            data = self.put_weights(jax.random.key_data(x))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        return jax.make_array_from_process_local_data(NamedSharding(self.mesh, P()), np.asarray(x))

    def put_rows(self, rows: np.ndarray) -> Any:
        if self.mesh is None:
            return rows
        return jax.make_array_from_process_local_data(NamedSharding(self.mesh, P(self.axes)), rows)

    def shard_rows(self, rows: Array, axes: tuple[str, ...]) -> Array:
        """For use inside `jit`."""
        if self.mesh is not None and (explicit := self.mesh.explicit_axes):
            rows = jax.reshard(rows, P(tuple(a for a in axes if a in explicit) or None))
        if self.mesh is not None and (auto := self.mesh.auto_axes):
            spec = P(tuple(a for a in axes if a in auto) or None)
            rows = lax.with_sharding_constraint(rows, spec)
        return rows

    def get_local_rows(self, rows: Array) -> np.ndarray:
        if not self.is_distributed:
            return np.asarray(rows)
        shards = sorted(rows.addressable_shards, key=lambda shard: shard.index[0].start)
        return np.concatenate([np.asarray(shard.data) for shard in shards])

    def all_gather(self, value: Any) -> list[Any]:
        """A JSON value from each process, in order. This is a collective call."""
        if not self.is_distributed:
            return [value]
        messages = _all_gather_json({"value": value})
        for process, message in enumerate(messages):
            if "error" in message:
                raise _RemoteError(f"Process {process} failed: {message['error']}")
        return [message["value"] for message in messages]

    def all_reduce(self, result: Any) -> Any:
        """The sum of each process's `Report` or `Divergence`."""
        if not self.is_distributed:
            return result
        with self.propagate_errors():
            data = result.to_dict()
        return functools.reduce(operator.add, map(result.from_dict, self.all_gather(data)))

    @contextlib.contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """An exception inside, on one process, makes the others' next `all_gather` raise.

        So inside it, an `all_gather` must directly precede any program that spans the processes.
        """
        try:
            yield
        except BaseException as error:
            if self.is_distributed and not isinstance(error, _RemoteError):
                _all_gather_json({"error": repr(error)})
            raise
        self.all_gather(None)


def _all_gather_json(value: Any) -> list[Any]:
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    with jax.set_mesh(None):
        sizes = multihost_utils.process_allgather(np.int32(len(data)))
        capacity = 1 << max(int(sizes.max()).bit_length(), 10)  # Few shapes, few compilations.
        rows = multihost_utils.process_allgather(np.pad(data, (0, capacity - len(data))))
    return [json.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]
