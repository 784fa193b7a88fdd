"""Races the accelerator back ends' default sizes against alternatives, on a GPU."""

from collections.abc import Iterator
from dataclasses import replace

import jax

from benchmarks.cases import Case, Inputs, Program
from benchmarks.gpu import make_problem
from jppl._backends import hopper
from jppl._backends.accelerator import Accelerator
from jppl._backends.interface import Backend
from jppl._backends.selection import use_backend
from jppl._kernels.config import KernelConfig

_NARROW = KernelConfig(tile_n=128, stage_count=6)
_FORWARD = {
    "128x192": KernelConfig(),
    "128x128": _NARROW,
    "64x256": KernelConfig(tile_m=64, tile_n=256),
    "128x192, no cluster": KernelConfig(cluster_size=1),
    "128x192, groups of 4096": KernelConfig(group_rows=4096),
}
_COOPERATIVE = KernelConfig(tile_m=64, tile_n=256, cooperative=True)
_BACKWARD = {
    "128x192": KernelConfig(),
    "128x128": _NARROW,
    "cooperative, no cluster": replace(_COOPERATIVE, cluster_size=1),
    "cooperative, groups of 512": replace(_COOPERATIVE, group_rows=512),
}


def list_cases(size: str) -> Iterator[Case]:
    qwen = make_problem(size, 16384, 1024, 151936, "tied head")
    llama = make_problem(size, 16384, 4096, 128256)
    for job in ("forward", "three statistics", "train"):
        yield Case(qwen, job, ("kernel", "forward sizes", "limit"))
    yield Case(replace(qwen, options=("softcap",)), "forward", ("kernel", "forward sizes", "limit"))
    yield from (Case(x, "train", ("kernel", "backward sizes", "limit")) for x in (qwen, llama))
    for vocab in (128256, 50257):
        yield Case(make_problem(size, 8192, 0, vocab, "logits"), "forward", ("slices", "limit"))


def list_variants(case: Case, program: Program) -> dict[str, Program]:
    """`program` on each back end that `case.peers` names."""
    backends: dict[str, Backend] = {}
    if "slices" in case.peers:
        backends = {f"{n} slices": Accelerator(slice_count=n, packs_pairs=True) for n in (4, 8, 32)}
        backends["unpacked"] = Accelerator()
    if jax.default_backend() == "gpu":
        default = hopper.make_backend()
        for name, x in _FORWARD.items() if "forward sizes" in case.peers else ():
            backends[f"forward {name}"] = replace(default, forward=x, forward_narrow=x)
        for name, x in _BACKWARD.items() if "backward sizes" in case.peers else ():
            backends[f"backward {name}"] = replace(default, backward=x)

    def bind_backend(backend: Backend) -> Program:
        def run(inputs: Inputs) -> object:
            with use_backend(backend):
                return program(inputs)

        return run

    return {name: bind_backend(backend) for name, backend in backends.items()}
