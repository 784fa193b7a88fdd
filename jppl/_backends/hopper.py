"""The back end for a bfloat16 `Head` on an H100 or H200: Mosaic GPU matmuls with fused epilogues.

A forward pass is one launch that stores no logit. A gradient stores `E` from that launch, and
takes one more for the hidden states and one for the kernel. Each launch takes its row count at run
time, so unscored tokens cost no matmul.
"""

import dataclasses
import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P

from jppl._backends import epilogues, gathered, gradients, saved_exp
from jppl._backends.blocked import Blocked, Plan, split_evenly
from jppl._backends.columns import align_columns, get_width, make_columns
from jppl._backends.elementary import LOGIT_OPS
from jppl._backends.estimated_shift import estimate_shift, retry_on_overflow
from jppl._backends.interface import Config, Inputs, Partials, SavedExp, make_empty_grads, map_grads
from jppl._backends.reduction import has_access, merge_partials
from jppl._kernels.config import TILE_K, KernelConfig
from jppl._predictions import Head
from jppl._stats.statistic import MAIN, Access
from jppl._stats.tile import Columns
from jppl._stats.top_k import TopK
from jppl._stats.uniform_nll import UniformNLL
from jppl._validation.varying import cast_to_varying, get_varying_axes

_MATMUL_MODULE = "jppl._kernels.matmul"  # It imports Pallas, so it is loaded on first use.

_FORWARD = KernelConfig()
# A 128 x 192 accumulator leaves too few registers for a larger epilogue.
_FORWARD_NARROW = KernelConfig(tile_n=128, stage_count=6)
_BACKWARD = KernelConfig(tile_m=64, tile_n=256, cooperative=True)


def find_unsupported(config: Config, inputs: Inputs) -> str | None:
    """What keeps the kernel from running this pass, if anything."""
    head, *others = inputs.predictions
    for statistic in inputs.statistics.values():
        is_selection = statistic.access is Access.TOP_K and config.requires_grad is None
        if not (statistic.access in (Access.SOFTMAX, Access.STREAMING) or is_selection):
            name = type(statistic).__name__.replace("CandidateNLL", "NLL(candidates)")
            return f"`{name}`" + " with a gradient" * (statistic.access is Access.TOP_K)
        if statistic.get_distributions() != (MAIN,):
            return f"`{type(statistic).__name__}`"
    if type(head) is not Head or others:
        return f"`{type(head).__name__}`, a subclass of `Head`"
    if head.kernel_scale is not None:
        return "`kernel_scale`"
    is_bfloat16 = head.hidden.dtype == head.kernel.dtype == jnp.bfloat16
    if not is_bfloat16 or config.dtype != "float32":
        return f"{head!r}: `hidden` and `kernel` must be bfloat16, and no array float64"
    if jax.export.is_symbolic_dim(inputs.mask.size) or not inputs.mask.size:
        return f"the token count {inputs.mask.size}"
    if (device := _get_local_gpu()) and str(device.compute_capability) != "9.0":
        return f"{device.device_kind}: it needs compute capability 9.0"
    try:
        importlib.import_module(_MATMUL_MODULE)
    except ImportError as error:
        return f"this installation, in which Pallas does not import: {error}"
    return None


def is_preferred(config: Config, inputs: Inputs) -> bool:
    """Whether `implementation=None` selects the kernel."""
    is_default = getattr(inputs.predictions[0], "implementation", "xla") is None
    return is_default and _get_local_gpu() is not None and not find_unsupported(config, inputs)


def make_backend() -> "Hopper":
    device = _get_local_gpu()
    return Hopper() if device is None else Hopper(sm_count=device.core_count)


def _get_local_gpu() -> Any:
    return jax.local_devices()[0] if jax.default_backend() == "gpu" else None


@dataclasses.dataclass(frozen=True)
class Hopper(Blocked):
    forward: KernelConfig = _FORWARD
    forward_narrow: KernelConfig = _FORWARD_NARROW
    backward: KernelConfig = _BACKWARD
    max_block_bytes: int = saved_exp.MAX_SAVED_BYTES
    sm_count: int = 132
    interpret: Any = None

    def make_plan(self, config: Config, inputs: Inputs, has_residual: bool) -> tuple[Plan, Inputs]:
        """All rows are one block, unless what it stores would exceed `max_block_bytes`.

        A loss of the NLL and the log-sum-exp feeds `E` to the matmuls. Any other converts `E` in
        one elementwise pass, except under a soft-cap, where that pass needs the float32 logits.
        """
        config, inputs = align_columns(
            config, _align_hidden_size(inputs), saved_exp.COLUMN_ALIGNMENT
        )
        has_grads = config.requires_grad is not None
        saves_exp = has_grads and saved_exp.can_use_saved_exp(config, inputs)
        # Stored are `E`; float32 logits, with or without their gradient; or each tile's partials.
        forward_bytes = 4 if has_access(inputs, Access.TOP_K) else 0.25
        bytes_per_logit = 2 if saves_exp else 6 if has_grads else forward_bytes
        width, alignment = get_width(inputs), saved_exp.ROW_ALIGNMENT
        max_rows = max(int(self.max_block_bytes / (bytes_per_logit * width)), alignment)
        rows = split_evenly(inputs.mask.size, max_rows, alignment)
        rows = saved_exp.get_saved_shape(inputs)[0] if has_residual else rows
        return Plan(config, LOGIT_OPS, width, (rows,), saves_exp), inputs

    def reduce_block(self, plan: Plan, block: Inputs, saves_logits: bool) -> tuple[Partials, Any]:
        saves_logits |= has_access(block, Access.TOP_K)
        partials, maxima, raw_logits = self._launch_forward(plan.config, block, saves_logits, None)
        for i, statistic in block.statistics.items():
            if isinstance(statistic, TopK):
                columns = make_columns(plan.config, block, plan.tile_columns)
                partials.statistics[i] = statistic.select(raw_logits, columns, maxima.T)
        return partials, [raw_logits]

    def exponentiate_block(self, plan: Plan, block: Inputs) -> tuple[Partials, SavedExp]:
        """`E` is stored before the row's maximum is known, so its shift is an estimate."""
        config, raw_target = plan.config, None
        if block.targets is not None:
            indices = block.targets - make_columns(config, block, 0).start
            indices = jnp.clip(indices, 0, plan.tile_columns - 1)
            head = gathered.move_vocab_first(block.predictions[0])
            raw_target = gathered.project_gathered(gathered.take_columns(head, indices))

        def launch(shift: Array) -> tuple[Partials, Array, Array]:
            shift = jnp.where(block.mask, shift, jnp.finfo(shift.dtype).max)  # `E` is 0 there.
            partials, _, exp_logits = self._launch_forward(config, block, False, shift)
            return partials, partials.softmaxes[MAIN].shift, exp_logits

        shift = estimate_shift(config, block, raw_target)
        partials, shift, exp_logits = retry_on_overflow(launch, block, shift)
        return partials, SavedExp(exp_logits, shift)

    def differentiate_tile(
        self, plan: Plan, tile: Inputs, saved: Any, columns: Columns, accumulates: bool
    ) -> Inputs:
        config, row_scale = plan.config, tile.mask.astype(jnp.float32)

        def convert_exp(state: tuple[Array, Inputs]) -> tuple[Array, Inputs]:
            (matrix,), grads = saved_exp.grad_from_saved_exp(
                config, tile, saved._replace(exp_logits=state[0]), columns
            )
            return matrix.astype(jnp.bfloat16), grads

        grads = make_empty_grads(config)
        if not isinstance(saved, SavedExp):
            (matrix,), grads = gradients.grad_from_logits(config, tile, saved, columns, plan.ops)
        elif saved_exp.is_linear_in_exp(config, tile):
            matrix, row_scale = saved_exp.factor_saved_exp(tile, saved, columns)
        else:
            zeros = map_grads(
                lambda _, x: jnp.zeros_like(x), config.requires_grad.transforms, tile.transforms
            )
            state = saved.exp_logits, grads._replace(transforms=zeros)
            matrix, grads = saved_exp.apply_in_place(tile.mask.any(), convert_exp, state)
        head_grads = self._pull_back(config, tile, matrix.astype(jnp.bfloat16), row_scale)
        return grads._replace(predictions=(head_grads,))

    def _pull_back(self, config: Config, block: Inputs, matrix: Array, row_scale: Array) -> Any:
        """The head's gradients, if that of its logits is `row_scale[:, None] * matrix`."""
        head: Any = block.predictions[0]
        layouts, mask = config.requires_grad.predictions[0], block.mask[:, None]
        row_count, grads = block.mask.sum(dtype=jnp.int32), {}
        matmul = functools.partial(self._run_matmul, epilogues.scale_rows, self.backward)
        if layouts.hidden:
            options = {"row_operands": row_scale, "row_count": row_count}
            _, grads["hidden"] = matmul(
                matrix, head.kernel, transpose_rhs=not head.vocab_first, **options
            )
        if layouts.kernel:
            hidden = jnp.where(mask, row_scale[:, None] * head.hidden.astype(jnp.float32), 0)
            operands = (matrix, hidden.astype(jnp.bfloat16))[:: 1 if head.vocab_first else -1]
            has_rows = jnp.broadcast_to(row_count > 0, len(head.kernel)).astype(jnp.float32)
            options = {"row_operands": has_rows, "contraction_count": jnp.maximum(row_count, 1)}
            _, grads["kernel"] = matmul(*operands, transpose_lhs=True, **options)
        if layouts.bias:  # Rows beyond the last tile are uninitialised: never multiply them by 0.
            logit_grads = row_scale[:, None] * matrix.astype(jnp.float32)
            grads["bias"] = jnp.where(mask, logit_grads, 0).sum(0)
        return layouts._replace(**{name: x.astype(jnp.float32) for name, x in grads.items()})

    def _launch_forward(
        self, config: Config, block: Inputs, saves_logits: bool, saved_shift: Array | None
    ) -> tuple[Partials, Any, Any]:
        """The merged partials, each column tile's maximum for `TopK`, and the stored matrix."""
        head: Any = block.predictions[0]
        columns = make_columns(config, block, head.width)
        limit = columns.start + head.width if columns.limit is None else columns.limit
        targets = jnp.zeros_like(block.mask, jnp.int32) if block.targets is None else block.targets
        # Another shard's target must not match a column that alignment has added to this one.
        targets = jnp.where(targets < limit, targets, columns.start + 2 * head.width + 256)
        # Padding arrives as -inf. Only a mean over the columns must tell that from a -inf logit.
        counts_columns = any(isinstance(x, UniformNLL) for x in block.statistics.values())
        relative_limit = limit - targets if counts_columns else None
        if (bias := head.bias) is not None:
            bias = columns.mask(bias[None].astype(jnp.float32), 0)[0]
        needs_few_registers = not (
            saves_logits or has_access(block, Access.STREAMING) or head.softcap
        )
        (partials, maxima), stored = self._run_matmul(
            functools.partial(epilogues.reduce_logits, config, block, saves_logits),
            self.forward if needs_few_registers else self.forward_narrow,
            jnp.where(block.mask[:, None], head.hidden, 0),
            head.kernel,
            transpose_rhs=head.vocab_first,
            row_operands=(block.transforms, relative_limit, saved_shift),
            column_operands=bias,
            column_origins=targets - columns.start,
            row_count=block.mask.sum(dtype=jnp.int32),
            column_count=limit - columns.start,
        )
        return merge_partials(block, partials), maxima, stored

    def _run_matmul(
        self, epilogue: Any, kernel_config: KernelConfig, *operands: Array, **options: Any
    ) -> Any:
        """Launch on each device. XLA cannot partition a kernel, so every axis is manual."""
        run_matmul = importlib.import_module(_MATMUL_MODULE).run_matmul
        kernel_config = dataclasses.replace(
            kernel_config, sm_count=self.sm_count, interpret=self.interpret
        )
        static = {name: x for name, x in options.items() if isinstance(x, int)}
        arrays = operands, {name: x for name, x in options.items() if name not in static}

        def launch(operands: Any, options: dict[str, Any]) -> Any:
            with jax.enable_x64(False):
                return run_matmul(*operands, epilogue, kernel_config, **options, **static)

        mesh = jax.sharding.get_abstract_mesh()
        if axes := frozenset(mesh.axis_names) - frozenset(mesh.manual_axes):
            launch = jax.shard_map(
                launch, in_specs=P(), out_specs=P(), axis_names=axes, check_vma=False
            )
        return cast_to_varying(launch(*arrays), get_varying_axes(arrays))


def _align_hidden_size(inputs: Inputs) -> Inputs:
    head: Any = inputs.predictions[0]
    padding = ((0, 0), (0, -head.hidden.shape[-1] % TILE_K))
    kernel = jnp.pad(head.kernel, padding if head.vocab_first else padding[::-1])
    head = head._replace(hidden=jnp.pad(head.hidden, padding), kernel=kernel)
    return inputs._replace(predictions=(head,))
