"""The portable back end for GPUs and TPUs: blocks of full rows, read as few times as possible.

A tile of columns would cost a copy of a slice of the kernel, and of its gradient, for each block.
"""

import dataclasses
from collections.abc import Sequence

import jax
from jax import Array

from jppl._backends.blocked import Blocked, Plan, split_evenly
from jppl._backends.columns import align_columns, get_width
from jppl._backends.elementary import LOGIT_OPS
from jppl._backends.interface import Config, Inputs, Partials
from jppl._backends.online import reduce_online
from jppl._backends.reduction import has_access, needs_sum
from jppl._stats.statistic import Access
from jppl._stats.tile import Columns


@dataclasses.dataclass(frozen=True)
class Accelerator(Blocked):
    alignment: int = 128  # Tensor cores and a TPU's layouts need every side to be a multiple.
    max_unblocked_logits: int = 2**25  # Up to here, a loop costs more than it saves.
    # A shorter block is bound by reading the kernel, and by adding to its float32 gradient.
    min_block_rows: int = 1024
    max_block_rows: int = 4096
    slice_count: int = 16  # Of a row, which are reduced elementwise first.
    packs_pairs: bool = False  # Whether that reduction's operands are complex, for XLA:GPU.

    def make_plan(self, config: Config, inputs: Inputs, has_residual: bool) -> tuple[Plan, Inputs]:
        """Stored logits and small heads are one block, and large heads loop over blocks.

        One pass over the logits reduces them, and a second writes their gradient. Saving `E` would
        not spare that: XLA does not fuse a reduction with a store of its terms.
        """
        tokens = inputs.mask.size
        tokens = 2**16 if jax.export.is_symbolic_dim(tokens) else tokens
        is_small = tokens * config.column_count <= self.max_unblocked_logits
        # Aligning copies the kernel, which a few tokens' matmuls would not repay.
        if not any(x._is_materialized for x in inputs.predictions) and tokens >= 2 * self.alignment:
            config, inputs = align_columns(config, inputs, self.alignment)
        if config.is_materialized or is_small or tokens <= self.min_block_rows:
            return Plan(config, LOGIT_OPS, get_width(inputs)), inputs

        # A block's logits, with the kernel's gradient, take under half the plain formula's memory.
        max_rows = int(0.22 * tokens)
        if config.requires_grad is not None:
            arrays = inputs.predictions[0].arrays().values()
            hidden_size = max(x.shape[-1] for layout, x in arrays if layout.per_token)
            max_rows = int(0.4 * tokens - 0.62 * hidden_size) // len(inputs.predictions)
        max_rows = min(max(max_rows, self.min_block_rows), self.max_block_rows)
        rows = split_evenly(tokens, max_rows - max_rows % self.alignment, self.alignment)
        last_rows = split_evenly(rows, rows // 4, self.alignment)
        return Plan(config, LOGIT_OPS, get_width(inputs), (rows, last_rows)), inputs

    def reduce_tile(
        self, plan: Plan, tile: Inputs, raw_logits: Sequence[Array], columns: Columns
    ) -> Partials:
        if has_access(tile, Access.FULL_ROW) or not needs_sum(tile):
            return super().reduce_tile(plan, tile, raw_logits, columns)
        # Slicing an axis that the compiler may have sharded would move the logits.
        slice_count = 1 if plan.config.placement.is_auto_partitioned else self.slice_count
        return reduce_online(tile, raw_logits, columns, slice_count, self.packs_pairs)
