"""What the Flax and CLU metrics share: reading a step's keywords."""

from typing import Any

from jppl._functions.metrics import tally
from jppl._tally import Tally


def read_tally(outputs: dict[str, Any]) -> Tally:
    """The given `tally`, or that of `logits`, `labels` and `mask`. Other keywords are ignored."""
    if "tally" in outputs:
        if not isinstance(outputs["tally"], Tally):
            raise TypeError(f"`tally` is a {type(outputs['tally']).__name__}; expected a Tally.")
        return outputs["tally"].sum()
    if missing := [name for name in ("logits", "labels", "mask") if name not in outputs]:
        raise TypeError(
            f"Perplexity needs `logits`, `labels` and `mask`, or a `tally`; {missing} are not "
            f"among {sorted(outputs)}. To score every token, pass `mask=None`, or in an "
            "`nnx.MultiMetric`, which drops that, `mask=jnp.ones_like(labels)`."
        )
    return tally(outputs["logits"], outputs["labels"], outputs["mask"])
