"""The record of a batch's first invalid token: three int32s, for its cause, sequence and position.

People also add tallies leaf by leaf, with `tree.map` or `lax.psum`, and the sum of two causes would
be a third. So a cause is stored as a code that no sum of codes equals.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jppl._tally import summation
from jppl._validation.error_codes import ERROR_MESSAGES, ErrorCode

_CODE_START, _CODE_STEP = 2**16, 257
# Format 1 stored the bare cause.
_MESSAGE_BY_CODE = {
    code: message
    for cause, message in ERROR_MESSAGES.items()
    for code in (_CODE_START + _CODE_STEP * cause, int(cause))
}
_NO_ERROR = np.uint32(2**32 - 1)
# One uint32 holds a token's index and its cause, so one minimum finds both. Later tokens share
# this index, and are recorded with no position.
_LAST_INDEX = int(_NO_ERROR) // len(ErrorCode) - 1


def find_first_error(error_codes: Array) -> Array:
    """The record for an `ErrorCode` at each token; all 0 if there is none."""
    index = lax.iota(jnp.uint32, error_codes.size).reshape(error_codes.shape)
    if summation.get_size_bound(error_codes) > _LAST_INDEX:
        index = jnp.minimum(index, _LAST_INDEX)
    keys = jnp.where(
        error_codes > 0, index * len(ErrorCode) + error_codes.astype(jnp.uint32), _NO_ERROR
    )
    first = keys.min(initial=_NO_ERROR)
    index, cause = (x.astype(jnp.int32) for x in _divide(first, len(ErrorCode)))
    sequence, position = _divide(
        index, error_codes.shape[-1] if error_codes.ndim and error_codes.size != 0 else 1
    )
    if summation.get_size_bound(error_codes) > _LAST_INDEX:
        sequence = jnp.where(index < _LAST_INDEX, sequence, -1)
    record = jnp.stack([_CODE_START + _CODE_STEP * cause, sequence, position])
    return jnp.where(first < _NO_ERROR, record, 0)


def describe_first_error(records: np.ndarray) -> str:
    """A sentence on the first of `(N, 3)` records that is not all 0."""
    code, sequence, position = records[(records[:, 0] != 0).argmax()].tolist()
    if code not in _MESSAGE_BY_CODE:
        return (
            "The cause was lost when the tallies' arrays were added one by one; `+`, `.sum()` and "
            "`.psum()` keep it."
        )
    location = f"at position {position} of sequence {sequence}" if sequence >= 0 else "late"
    return f"The first is {location} in its batch: {_MESSAGE_BY_CODE[code]}."


def _divide(x: Array, by: int) -> tuple[Array, Array]:
    """`divmod` for values that are not negative, without the fixes of sign that `jnp` traces."""
    divisor = jnp.asarray(by).astype(x.dtype)  # `by` may be symbolic.
    return lax.div(x, divisor), lax.rem(x, divisor)
