"""The whole computation, with no tile and no loop. Read this back end first.

It builds all of the logits. Tests compare the others with it, and second derivatives go through it.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jppl._backends import gradients
from jppl._backends.columns import get_width, make_columns, restore_columns, slice_columns
from jppl._backends.interface import Backend, Config, Inputs, Outputs, SavedExp
from jppl._backends.reduction import reduce_tiles
from jppl._backends.saved_exp import get_saved_shape
from jppl._stats.tile import Columns, Ops


@dataclasses.dataclass(frozen=True)
class Reference(Backend):
    def reduce(self, config: Config, inputs: Inputs) -> Outputs:
        return Outputs(reduce_tiles(inputs, *self.project(config, inputs), Ops())[0])

    def reduce_and_save(self, config: Config, inputs: Inputs) -> Outputs:
        """`compute_grads` projects again, so the saved arrays are only placeholders."""
        shape, dtype = get_saved_shape(inputs), inputs.predictions[0].cotangent_dtype
        saved = SavedExp(jnp.full(shape, jnp.nan, dtype), jnp.zeros(shape[0], config.dtype))
        return self.reduce(config, inputs)._replace(saved=saved)

    def compute_grads(self, config: Config, inputs: Inputs) -> Outputs:
        raw_logits, columns = self.project(config, inputs)
        logit_grads, grads = gradients.grad_from_logits(config, inputs, raw_logits, columns, Ops())
        grads = self.pull_back(config, inputs, columns, logit_grads, grads)
        return Outputs(grads=restore_columns(grads, inputs))

    def reduce_with_grads(self, config: Config, inputs: Inputs) -> Outputs:
        partials = self.reduce(config, inputs).partials
        # XLA sees that both passes project the same logits, and computes them once.
        outputs = self.compute_grads(config, gradients.attach_cotangent(config, inputs, partials))
        return outputs._replace(partials=partials)

    def project(self, config: Config, inputs: Inputs) -> tuple[list[Array], Columns]:
        """Each prediction's raw logits, and the columns that they are in."""
        inputs = _slice_to_common_width(inputs)
        columns = make_columns(config, inputs, get_width(inputs))
        predictions = [gradients.fill_padding(config, x, columns) for x in inputs.predictions]
        return [x.project() for x in predictions], columns

    def pull_back(
        self,
        config: Config,
        inputs: Inputs,
        columns: Columns,
        logit_grads: Sequence[Array],
        grads: Inputs,
    ) -> Inputs:
        return gradients.pull_back(
            config, _slice_to_common_width(inputs), columns, logit_grads, grads
        )


def _slice_to_common_width(inputs: Inputs) -> Inputs:
    width = get_width(inputs)
    return inputs.map_arrays(lambda layout, x: slice_columns(layout, x, 0, width))
