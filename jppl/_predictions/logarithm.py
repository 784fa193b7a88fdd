"""The logarithm of a probability.

In jax 0.11.2, the second derivative of `jnp.log` divides by `x**2`, which is 0 below 1e-19.
"""

import jax
import jax.numpy as jnp

log = jax.custom_jvp(jnp.log)
reciprocal = jax.custom_jvp(jnp.reciprocal)

log.defjvps(lambda tangent, _, x: tangent * reciprocal(x))
reciprocal.defjvps(lambda tangent, result, _: -(tangent * result) * result)
