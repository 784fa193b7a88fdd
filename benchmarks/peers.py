"""torch.compile, Liger, Cut Cross-Entropy and tokamax, each where it is installed."""

import functools
import importlib
import logging
import math
import sys
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from benchmarks.cases import Case, Inputs, Program
from benchmarks.timing import Contender

# The peers and the plain formula round a bfloat16 head's logits, or its loss, to bfloat16.
BFLOAT16_LOGITS_TOLERANCE = 5e-2


@functools.cache
def optional(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        print(f"Left out, since {name} does not import: {error}", file=sys.stderr)
        return None


def _torch_loss(torch: Any, job: str, z: Any, batch: Any, *teachers: Any) -> tuple[Any, ...]:
    """The loss and what is logged, from flat float32 logits."""
    functional, count = torch.nn.functional, batch.mask.sum()
    labels = torch.where(batch.mask, batch.targets, -100)
    if job in ("forward", "train"):
        return (functional.cross_entropy(z, labels),)
    nll = functional.cross_entropy(z, labels, reduction="none")
    if job == "frozen kernel":
        return (nll.square().sum() / count,)
    log_probs = z.log_softmax(-1)
    if job == "distillation by KL":
        teacher = teachers[0].log_softmax(-1)
        kl = (teacher.exp() * (teacher - log_probs)).sum(-1)
        return (((nll + kl) * batch.mask).sum() / count,)
    assert job == "GRPO", job
    ratio = (-nll - batch.old_log_probs).exp()
    gain = torch.minimum(ratio * batch.advantages, ratio.clamp(0.8, 1.2) * batch.advantages)
    loss = -gain + 0.01 * (log_probs.exp() * log_probs).sum(-1)
    return (loss * batch.mask).sum() / count, (z.argmax(-1) == labels).sum() / count


def compile_torch_peers(
    case: Case, make_inputs: Callable[[], Inputs]
) -> Callable[[Inputs], dict[str, Contender]]:
    """Run each peer once, which compiles it. Returns the function that binds them to inputs."""
    is_gpu, job = jax.default_backend() == "gpu", case.job_name
    torch = optional("torch") if "torch" in case.peers and jax.default_backend() != "tpu" else None
    if not torch or (is_gpu and not torch.cuda.is_available()):
        return lambda _: {}
    torch.set_float32_matmul_precision("high" if is_gpu else "highest")
    torch._dynamo.config.recompile_limit = 64  # Every case compiles the same function.
    is_tied = case.problem.kind == "tied head"

    def compute_logits(arrays: dict[str, Any]) -> Any:
        z = arrays["values"] if "values" in arrays else arrays["hidden"] @ arrays["weight"].T
        return z.float().flatten(0, -2)

    def compute_plain(arrays: dict[str, Any], batch: Any, teachers: Any) -> tuple[Any, ...]:
        return _torch_loss(
            torch, job, compute_logits(arrays), batch, *map(compute_logits, teachers)
        )

    functions = {"torch.compile": torch.compile(compute_plain, dynamic=False)}
    if is_gpu and "liger" in case.peers and (liger := optional("liger_kernel.transformers")):
        liger_loss = liger.LigerFusedLinearCrossEntropyLoss()
        functions["Liger"] = lambda x, b, _: (liger_loss(x["weight"], x["hidden"], b.targets),)
    if is_gpu and "cce" in case.peers and (cce := optional("cut_cross_entropy")):
        cce_loss = cce.linear_cross_entropy
        functions["Cut Cross-Entropy"] = lambda x, b, _: (
            cce_loss(x["hidden"], x["weight"], b.targets),
        )

    def convert_array(x: Array) -> Any:
        return (
            torch.from_dlpack(x).clone().long()
            if x.dtype == "int32"
            else torch.from_dlpack(x).clone()
        )

    def bind_inputs(inputs: Inputs) -> dict[str, Contender]:
        arrays, batch, teachers = jax.tree.map(convert_array, inputs)
        batch = jax.tree.map(lambda x: x.flatten(0, len(case.problem.tokens) - 1), batch)
        for each in (arrays, *teachers):  # PyTorch's layout is (V, D).
            if "kernel" in each:
                each["weight"] = each["kernel"] = (
                    each["kernel"] if is_tied else each["kernel"].T.contiguous()
                )
        trained = {
            name: arrays[name].requires_grad_()
            for name in sorted(case.job.trained)
            if name in arrays
        }

        def run_peer(fn: Any) -> Any:
            values = fn(arrays, batch, teachers)
            grads = torch.autograd.grad(values[0], [*trained.values()]) if trained else ()
            pairs = zip(trained, grads, strict=True)
            return values, [x.T if name == "kernel" and not is_tied else x for name, x in pairs]

        def wait(_: Any) -> None:
            if is_gpu:
                torch.cuda.synchronize()

        # Cut Cross-Entropy drops small terms of the gradient by default, and is not compared.
        return {
            name: Contender(
                functools.partial(run_peer, fn),
                tolerance=math.inf
                if name.startswith("Cut") or job == "GRPO"
                else BFLOAT16_LOGITS_TOLERANCE,
                wait=wait,
            )
            for name, fn in functions.items()
        }

    for name, contender in bind_inputs(make_inputs()).items():
        try:
            contender.run()
        except Exception as error:  # A peer may not support this version of PyTorch or Triton.
            print(f"Left out, since {name} failed: {str(error)[-200:]}", file=sys.stderr)
            del functions[name]
    contender = None  # type: ignore[assignment]
    torch.cuda.empty_cache()
    return bind_inputs


def make_tokamax_programs(case: Case) -> dict[str, Program]:
    """It has no mask and no options, so it runs only the plainest jobs."""
    if not (library := optional("tokamax")):
        return {}
    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns of each shape that is not tuned.

    def loss(implementation: str, inputs: Inputs) -> Array:
        hidden, kernel = inputs.arrays["hidden"], inputs.arrays["kernel"]
        return library.linear_softmax_cross_entropy_loss(
            hidden.reshape(-1, hidden.shape[-1]),
            inputs.batch.targets.ravel(),
            kernel.T if case.problem.kind == "tied head" else kernel,
            reduction="mean",
            implementation=implementation,
        )

    return {
        f"tokamax {name}": case.transformed(functools.partial(loss, name))
        for name in ("xla", "chunked_xla")
    }
