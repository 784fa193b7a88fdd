"""What the Hopper back end compiles to for an H100, and what it rejects. Nothing runs."""

import dataclasses
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh

import jppl
from h100 import compile_for_h100, count_kernel_launches, get_devices
from jppl._backends import hopper, selection
from jppl.stats import KL, NLL, Entropy, LogProbs, TopK
from statistics_table import KERNEL_STATISTICS
from support import array, cases

TOKENS, HIDDEN_SIZE, VOCAB = 16384, 1024, 151936
SHAPES = array(TOKENS, HIDDEN_SIZE), array(VOCAB, HIDDEN_SIZE), array(TOKENS, dtype="int32")


def make_step(loss, argnums=(), implementation="mosaic_gpu", **options):
    def compute_loss(hidden, embedding, targets):
        head = jppl.Head.tied(hidden, embedding, implementation=implementation, **options)
        return loss(head, targets)

    return jax.value_and_grad(compute_loss, argnums) if argnums else compute_loss


def compute_cross_entropy(head, targets, **options):
    return jppl.cross_entropy(head, targets, **options)[0]


def compute_sequence_loss(head, targets):
    return jax.nn.softplus(jppl.token_nll(head, targets).sum())


def compute_entropy_bonus(head, targets):
    stats = NLL(), Entropy()
    return jppl.token_loss(head, targets, stats=stats, fn=lambda v: v[0] - 0.1 * v[1])[0]


# The step, its launches, its GiB of temporary memory, and whether its epilogue is the NLL's alone.
STEPS = {
    "forward": (make_step(jppl.token_nll), 1, 0.25, True),
    "train": (make_step(compute_cross_entropy, (0, 1)), 3, 4.9, True),
    "frozen kernel": (make_step(compute_sequence_loss, (0,)), 2, 4.9, True),
    "any cotangent": (make_step(compute_sequence_loss, (0, 1)), 3, 5.2, True),
    "statistics": (
        make_step(lambda *x: jppl.token_stats(*x, stats=KERNEL_STATISTICS)),
        1,
        0.12 * len(KERNEL_STATISTICS),
        False,
    ),
    "top k": (make_step(lambda *x: jppl.token_stats(*x, stats=TopK(64))), 1, 4.9, False),
    "soft-cap": (make_step(compute_cross_entropy, (0, 1), softcap=30.0), 3, 5.0, False),
    "entropy bonus": (make_step(compute_entropy_bonus, (0, 1)), 3, 5.0, False),
    "smoothing": (
        make_step(lambda *x: compute_cross_entropy(*x, label_smoothing=0.1), (0, 1)),
        3,
        5.2,
        False,
    ),
}


@pytest.mark.parametrize("name", cases(STEPS, ["forward", "train", "statistics"]))
def test_launches_memory_and_spills(name, monkeypatch, capfd):
    step, launch_count, max_gib, is_nll = STEPS[name]
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    compiled = compile_for_h100(step, *SHAPES)
    assert count_kernel_launches(compiled) == launch_count
    assert compiled.memory_analysis().temp_size_in_bytes < max_gib * 2**30
    spills = re.findall(r"(\d+) bytes spill stores", "".join(capfd.readouterr()))
    assert not is_nll or set(spills) <= {"0"}
    assert spills or name != "forward"  # A later test may find its kernels in a cache.


@pytest.mark.long
def test_a_huge_batch_runs_in_blocks():
    shapes = array(131072, 4096), array(262144, 4096), array(131072, dtype="int32")
    compiled = compile_for_h100(make_step(compute_cross_entropy, (0, 1)), *shapes)
    assert count_kernel_launches(compiled) == 3
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * 2**30  # `E` would be 64 GiB.


MODES = ["explicit", "auto", "shard_map", "partial shard_map", "in_shardings", "x64"]


@pytest.mark.parametrize("mode", cases(MODES, ["shard_map"]))
def test_compiles_in_every_sharding_mode(mode):
    axis_type = AxisType.Auto if mode in ("auto", "in_shardings") else AxisType.Explicit
    devices = np.reshape(get_devices(8), (2, 2, 2))
    mesh = Mesh(devices, ("data", "model", "unused"), axis_types=(axis_type,) * 3)
    specs = P("data"), P("model"), P("data")
    loss = make_step(compute_cross_entropy, vocab_axis=None if mode == "in_shardings" else "model")
    if "shard_map" in mode:
        axes = {"data", "model"} if "partial" in mode else set(mesh.axis_names)
        summed = lambda *x, local=loss: jax.lax.psum(local(*x), "data")  # noqa: E731
        loss = jax.shard_map(summed, mesh=mesh, in_specs=specs, out_specs=P(), axis_names=axes)
    shardings = [jax.NamedSharding(mesh, spec) for spec in specs]
    step = jax.value_and_grad(jax.checkpoint(loss) if mode == "auto" else loss, (0, 1))
    with jax.enable_x64(mode == "x64"):
        if mode == "in_shardings":  # The types then show no mesh.
            lowered = jax.jit(step, in_shardings=shardings).lower(*SHAPES)
        else:
            args = [x.update(sharding=each) for x, each in zip(SHAPES, shardings, strict=True)]
            lowered = jax.jit(step).lower(*args)
        assert count_kernel_launches(lowered.compile({"xla_gpu_autotune_level": 0})) >= 3


@dataclasses.dataclass(frozen=True)
class Subclass(jppl.Head):
    pass


HIDDEN, KERNEL = jnp.ones((3, 8), "bfloat16"), jnp.ones((8, 50), "bfloat16")
HEAD, TARGETS = jppl.Head(HIDDEN, KERNEL, implementation="mosaic_gpu"), np.zeros(3, "int32")


@pytest.mark.parametrize(
    ("head", "statistic", "message"),
    [
        (Subclass(HIDDEN, KERNEL, implementation="mosaic_gpu"), NLL(), "`Subclass`, a subclass"),
        (dataclasses.replace(HEAD, hidden=np.ones((3, 8))), NLL(), "must be bfloat16"),
        (dataclasses.replace(HEAD, kernel_scale=np.ones(50)), NLL(), "`kernel_scale`"),
        (HEAD, KL(np.zeros((3, 50))), "`KL`"),
        (HEAD, LogProbs(TARGETS[:, None]), "`LogProbs`"),
        (HEAD, NLL(TARGETS[:, None]), r"`NLL\(candidates\)`"),
        (dataclasses.replace(HEAD, implementation="triton"), NLL(), "'triton'; expected None"),
    ],
)
def test_an_unsupported_call_is_rejected_by_name(head, statistic, message):
    with pytest.raises(ValueError, match=message):
        jppl.token_stats(head, TARGETS, stats=statistic)


def test_another_platform_is_rejected_by_name():
    with pytest.raises(ValueError, match=r"'mosaic_gpu'.* tpu"):
        jax.export.export(jax.jit(jppl.token_nll), platforms=["tpu"])(HEAD, TARGETS)


@pytest.mark.parametrize(
    ("capability", "implementation", "target", "uses_kernel"),
    [
        ("9.0", None, "cuda", True),
        ("9.0", "xla", "cuda", False),
        ("8.0", None, "cuda", False),
        ("9.0", None, "tpu", False),
        ("9.0", None, "export", False),
    ],
)
def test_the_default_selects_the_kernel_only_for_a_local_hopper(
    monkeypatch, capability, implementation, target, uses_kernel
):
    device = types.SimpleNamespace(compute_capability=capability, core_count=132, device_kind="GPU")
    monkeypatch.setattr(hopper, "_get_local_gpu", lambda: device)
    monkeypatch.setattr(selection, "KERNEL_IS_DEFAULT", True)
    jax.clear_caches()
    step = jax.jit(make_step(jppl.token_nll, implementation=implementation))
    if target == "export":
        text = jax.export.export(step, platforms=["cuda"])(*SHAPES).mlir_module()
    else:
        text = step.trace(*SHAPES).lower(lowering_platforms=(target,)).as_text()
    jax.clear_caches()
    assert ("mosaic_gpu" in text) == uses_kernel
