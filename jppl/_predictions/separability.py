"""Rejects a custom `project` whose result would change when jppl slices its arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppl._predictions.prediction import Prediction

_PROBE_SIZE = 3  # Tokens, and columns.
# A logit's rounding depends on the tile's shape, at worst by a few bfloat16 roundings.
_TOLERANCE = 2.0**-6


def check_separable(prediction: Prediction) -> None:
    """Evaluate `project` on a small random tile, at trace time.

    The last logit must be bitwise equal when every other token, or every other column, is redrawn.
    It must also match the tile that holds that logit alone, which exposes a dependence on a
    column's index or on the tile's size.
    """
    rng, arrays = np.random.default_rng(0), prediction.arrays()

    def draw_array(name: str) -> np.ndarray:
        layout, array = arrays[name]
        shape = [_PROBE_SIZE, *array.shape[-1:]] if layout.per_token else list(array.shape)
        if layout.vocab is not None:
            shape[layout.vocab] = _PROBE_SIZE
        if len(shape) < 2 or not jnp.issubdtype(array.dtype, jnp.floating):
            return rng.uniform(0.5, 2, shape).astype(array.dtype)
        return (rng.standard_normal(shape, np.float32) * max(shape) ** -0.25).astype(array.dtype)

    def take_last(name: str, array: np.ndarray) -> np.ndarray:
        layout = arrays[name][0]
        array = array[-1:] if layout.per_token else array
        return array if layout.vocab is None else np.take(array, [-1], layout.vocab)

    def redraw_others(name: str, axis: int | None) -> np.ndarray:
        if axis is None:
            return tile[name]
        array = draw_array(name)
        np.moveaxis(array, axis, 0)[-1] = np.moveaxis(tile[name], axis, 0)[-1]
        return array

    @jax.jit
    def project_tile(fields: dict[str, Any]) -> jax.Array:
        return prediction._replace(**fields).project()

    try:
        tile = {name: draw_array(name) for name in arrays}
        probes = [
            tile,
            {
                name: redraw_others(name, 0 if x.per_token else None)
                for name, (x, _) in arrays.items()
            },
            {name: redraw_others(name, x.vocab) for name, (x, _) in arrays.items()},
            {name: take_last(name, array) for name, array in tile.items()},
        ]
        empty_mesh = jax.sharding.AbstractMesh((), ())
        with jax.core.eval_context(), jax.sharding.use_abstract_mesh(empty_mesh):
            results = [np.asarray(project_tile(probe), np.float64) for probe in probes]
    except Exception:  # It needs its mesh, or has a bug that the call itself reports.
        return
    expected, new_tokens, new_columns, alone = (result[-1, -1] for result in results)
    tolerance = _TOLERANCE * abs(results[0][np.isfinite(results[0])]).max(initial=0)
    for actual, bound, cause in [
        (new_tokens, 0, "the other tokens"),
        (new_columns, 0, "the other columns"),
        (alone, tolerance, "its index or the size of its tile"),
    ]:
        if not np.isclose(actual, expected, rtol=0, atol=bound, equal_nan=True):
            raise ValueError(
                f"In `{type(prediction).__name__}.project`, a logit depends on {cause}: a probe "
                f"gave {actual:.6g} for {expected:.6g}. jppl calls `project` on tiles, so it must "
                "compute each token and each column independently. Remove any `log_softmax`, and "
                "pass per-column values as a field with `Layout(vocab=-1)`."
            )
