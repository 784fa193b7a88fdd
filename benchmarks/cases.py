"""A case is one job on one problem. It gives the programs that race, and their arguments."""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, P, lax
from jax.sharding import AxisType, Mesh

from benchmarks.jobs import JOBS, Job
from benchmarks.problems import Arrays, Batch, Problem

Program = Callable[["Inputs"], Any]
_CHUNKS = 8


class Inputs(NamedTuple):
    arrays: Arrays
    batch: Batch
    teachers: tuple[Arrays, ...]


@dataclasses.dataclass(frozen=True)
class Case:
    problem: Problem
    job_name: str
    peers: tuple[str, ...] = ()  # Contenders besides jppl and the plain formula.
    vmapped: bool = False  # Over the first token axis.
    mesh_type: AxisType | None = None
    num_devices: int = 1
    timed: bool = True  # Otherwise it is too large to run here, and is only compiled.

    def __str__(self) -> str:
        parts = [str(self.problem), self.job_name, *["vmap"] * self.vmapped]
        if self.mesh_type:
            parts.append(f"{self.num_devices} {self.mesh_type.name} devices")
        return ", ".join(parts)

    @property
    def job(self) -> Job:
        return JOBS[self.job_name]

    def inputs(self) -> Inputs:
        teachers = (self.problem.arrays(seed=10),) if self.job.has_teacher else ()
        return Inputs(self.problem.arrays(), self.problem.batch(), teachers)

    def jppl_fn(self, jppl: ModuleType, **options: Any) -> Program:
        def run(inputs: Inputs) -> Any:
            build: Any = functools.partial(self.problem.prediction, jppl, **options)
            return self.job.jppl_fn(
                jppl, build(inputs.arrays), inputs.batch, *map(build, inputs.teachers)
            )

        return self.transformed(run)

    def plain(self, matmul_dtype: str | None = None) -> Program:
        return self.transformed(functools.partial(self._plain, matmul_dtype))

    def chunked(self) -> Program:
        """The usual way to save memory by hand: a scan of checkpointed chunks of the tokens."""

        def run(inputs: Inputs) -> Any:
            axes = self._token_axes(inputs)

            def split(axis: int | None, x: Array) -> Array | None:
                rest = x.shape[len(self.problem.tokens) :]
                return None if axis is None else x.reshape(_CHUNKS, -1, *rest)

            @jax.checkpoint
            def sums(chunk: Inputs) -> Any:
                chunk = _map(lambda part, whole: whole if part is None else part, chunk, inputs)
                return jax.tree.map(lambda x: x * chunk.batch.mask.sum(), self._plain(None, chunk))

            totals = lax.map(sums, _map(split, axes, inputs))
            return jax.tree.map(lambda x: x.sum() / inputs.batch.mask.sum(), totals)

        return self.transformed(run)

    def transformed(self, program: Program) -> Program:
        """With the case's gradient and `vmap`."""

        def with_gradient(inputs: Inputs) -> Any:
            def loss(trained: Arrays) -> tuple[Array, Any]:
                result = program(inputs._replace(arrays=inputs.arrays | trained))
                return result if isinstance(result, tuple) else (result, ())

            return jax.value_and_grad(loss, has_aux=True)(self._trained(inputs.arrays))

        run = with_gradient if self.job.trained else program
        if self.vmapped:
            return lambda inputs: jax.vmap(run, (self._token_axes(inputs),))(inputs)
        return run

    def shardings(self) -> Any:
        """The tokens are split over the devices."""
        axis_type = self.mesh_type or AxisType.Auto
        mesh = Mesh(np.array(jax.devices()[: self.num_devices]), "data", axis_types=(axis_type,))

        def sharding(axis: int | None, x: Array) -> Any:
            return jax.NamedSharding(mesh, P("data") if self.mesh_type and axis == 0 else P())

        shapes = jax.eval_shape(self.inputs)
        return _map(sharding, self._token_axes(shapes), shapes)

    def lower(self, program: Program) -> jax.stages.Lowered:
        shardings = self.shardings()
        shapes = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            jax.eval_shape(self.inputs),
            shardings,
        )
        with jax.set_mesh(shardings.batch.mask.mesh if self.mesh_type else None):
            return jax.jit(program).lower(shapes)

    def _plain(self, matmul_dtype: str | None, inputs: Inputs) -> Any:
        logits = functools.partial(self.problem.logits, matmul_dtype=matmul_dtype)
        return self.job.plain(logits(inputs.arrays), inputs.batch, *map(logits, inputs.teachers))

    def _trained(self, arrays: Arrays) -> Arrays:
        return {name: x for name, x in arrays.items() if name in self.job.trained}

    @staticmethod
    def _token_axes(inputs: Inputs) -> Any:
        """0 for each array that starts with the token axes, and None for the others."""
        per_token = ("values", "hidden", "temperature")
        arrays: Any = {name: 0 if name in per_token else None for name in inputs.arrays}
        batch = jax.tree.map(lambda _: 0, inputs.batch)
        return Inputs(arrays, batch, (arrays,) * len(inputs.teachers))


def _map(fn: Callable[..., Any], first: Any, *rest: Any) -> Any:
    return jax.tree.map(fn, first, *rest, is_leaf=lambda x: x is None)
