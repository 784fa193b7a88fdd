"""Compiles a case's contenders, and then times them."""

import dataclasses
import functools
import importlib
import math
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from unittest import mock

import jax

import jppl
from benchmarks import limits, peers, timing, tuning
from benchmarks.cases import Case, Program
from benchmarks.timing import LIMIT, Result

OTHER = "other checkout"
_WIDE_VECTORS = "jppl, 512-bit"
_NLL_ALONE = "NLL alone"


@dataclasses.dataclass(frozen=True)
class Settings:
    rounds: int
    wide_vectors: bool
    peers: bool
    other_checkout: Path | None


@functools.cache
def import_checkout(directory: Path) -> ModuleType:
    """The jppl package of another checkout, which coexists with this one's."""
    if not (directory / "jppl" / "__init__.py").is_file():
        raise SystemExit(f"{directory} is not a checkout of jppl: it has no jppl/__init__.py.")

    def unload_modules() -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.partition(".")[0] == "jppl"]
        return {name: sys.modules.pop(name) for name in names}

    own_modules = unload_modules()
    with mock.patch.object(sys, "path", [str(directory), *sys.path]):
        other = importlib.import_module("jppl")
    unload_modules()
    sys.modules.update(own_modules)
    return other


def prepare_case(case: Case, settings: Settings) -> Callable[[], Result]:
    """Compile every contender, and return the function that times them."""
    case = case if settings.peers else dataclasses.replace(case, peers=())
    if case.num_devices > jax.device_count():
        raise SystemExit(
            f"`{case}` needs {case.num_devices} devices; there are {jax.device_count()}."
        )
    programs = _list_programs(case, settings)
    compiled = {name: case.lower(program).compile() for name, program in programs.items()}
    if settings.wide_vectors:
        options = {"xla_cpu_prefer_vector_width": 512}
        compiled[_WIDE_VECTORS] = case.lower(programs["jppl"]).compile(dict(options))
    make_inputs = jax.jit(case.inputs, out_shardings=case.shardings()).lower().compile()
    torch_peers = peers.compile_torch_peers(case, make_inputs)

    def run_case() -> Result:
        inputs = make_inputs() if case.timed else None
        contenders = {
            name: timing.make_contender(call, inputs, tolerance=_get_tolerance(case, name))
            for name, call in compiled.items()
        }
        if inputs is None:
            return Result(str(case), {}, {name: x.temporary_mib for name, x in contenders.items()})
        if "limit" in case.peers and LIMIT not in contenders:
            contenders[LIMIT] = limits.read_on_cpu(inputs.arrays["values"])
        return timing.race(str(case), contenders | torch_peers(inputs), settings.rounds)

    return run_case


def _list_programs(case: Case, settings: Settings) -> dict[str, Program]:
    programs = {"jppl": case.jppl_fn(jppl)}
    if "kernel" in case.peers and jax.default_backend() == "gpu":
        programs["jppl"] = case.jppl_fn(jppl, implementation="mosaic_gpu")
        programs["jppl xla"] = case.jppl_fn(jppl, implementation="xla")
    programs |= tuning.list_variants(case, programs["jppl"])
    other = settings.other_checkout and import_checkout(settings.other_checkout)
    if other and _supports(other, case):
        programs[OTHER] = case.jppl_fn(other)
    if _NLL_ALONE in case.peers:
        programs[_NLL_ALONE] = dataclasses.replace(case, job_name="token_nll").jppl_fn(jppl)
    programs["plain"] = case.plain()
    if "float32" in case.peers and case.problem.dtype != "float32":
        programs["plain, float32 logits"] = case.plain("float32")
    if "chunked" in case.peers:
        programs["chunked scan"] = case.chunked()
    if "limit" in case.peers and (limit := limits.make_program(case)):
        programs[LIMIT] = limit
    return programs | (peers.make_tokamax_programs(case) if "tokamax" in case.peers else {})


def _supports(package: ModuleType, case: Case) -> bool:
    """An older checkout may lack a function or an option."""
    try:
        jax.eval_shape(case.jppl_fn(package), jax.eval_shape(case.inputs))
    except (AttributeError, TypeError):
        return False
    return True


def _get_tolerance(case: Case, contender: str) -> float:
    if contender == _NLL_ALONE:
        return math.inf  # It does another job.
    is_16_bit = case.problem.dtype != "float32"
    if is_16_bit and case.problem.is_head and contender.startswith(("tokamax", "chunked", "plain")):
        # Rounding the logits moves tokens across a clip, so only jppl's own can be compared.
        return math.inf if "GRPO" in case.job_name else peers.BFLOAT16_LOGITS_TOLERANCE
    # Gradients have the input's dtype, and a GPU's float32 matmuls are tf32.
    if is_16_bit and (case.job.trained or case.problem.kind == "Probs"):
        return 2e-2
    return 1e-4 if jax.default_backend() == "cpu" else 5e-3
