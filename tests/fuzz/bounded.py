"""float64 arrays that carry a bound on how far float32 arithmetic could stray from them.

This is running error analysis. Each operation passes on its operands' errors and adds a rounding
of its own, so a tolerance follows from the conditioning of the inputs that were drawn. An infinite
error means that float32 cannot decide the result. Zero times infinity is zero, as in an entropy.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

# Four times float32's rounding, since jppl's operations are not the oracle's one for one.
UNIT = 4 * 2.0**-24
LARGEST = float(np.finfo(np.float32).max)
SMALLEST = float(np.finfo(np.float32).tiny)
NEGLIGIBLE = 1e-30  # An exponential or a logit's gradient below this may be flushed to zero.


@dataclasses.dataclass
class Bounded:
    value: np.ndarray
    error: np.ndarray
    __array_ufunc__ = None  # NumPy then leaves `array * bounded` to this class.

    def __getitem__(self, index):
        return Bounded(self.value[index], self.error[index])

    def __neg__(self):
        return Bounded(-self.value, self.error)

    def __add__(self, other):
        other = exact(other)
        return _total(self.value + other.value, self.error + other.error)

    def __sub__(self, other):
        return self + -exact(other)

    def __rsub__(self, other):
        return -self + other

    def __mul__(self, other):
        other = exact(other)
        error = _times(self.error, abs(other.value) + other.error)
        error = error + _times(abs(self.value), other.error)
        return _rounded(_times(self.value, other.value), error)

    def __truediv__(self, other):
        other = exact(other)
        least = np.maximum(abs(other.value) - other.error, 0)
        return self * _rounded(1 / other.value, other.error / (least * abs(other.value)))

    def __matmul__(self, other):
        size = abs(other.value)
        error = (self.error + 2 * UNIT * abs(self.value)) @ size + abs(self.value) @ other.error
        return _rounded(self.value @ other.value, error + SMALLEST * (1 + size.sum(0)))

    __radd__, __rmul__ = __add__, __mul__

    @property
    def T(self):
        return Bounded(self.value.T, self.error.T)

    def sum(self, axis=None, keepdims=False):
        value, error, size = (
            x.sum(axis, keepdims=keepdims) for x in (self.value, self.error, abs(self.value))
        )
        depth = sum_depth(self.value.size // max(np.size(value), 1))
        overflows = np.isfinite(size) & (size > LARGEST)
        rounding = np.where(np.isfinite(size), depth * UNIT * size, 0)
        return _total(value, np.where(overflows, np.inf, error + rounding))

    def exp(self):
        value = np.exp(self.value)
        error = np.where(self.value < -1e30, 0, np.exp(self.value + self.error) - value)
        return _rounded(value, error + np.where(value < NEGLIGIBLE, value, 0))

    def expm1(self):
        return _rounded(np.expm1(self.value), np.exp(self.value) * np.expm1(self.error))

    def log(self):
        return _rounded(np.log(self.value), -np.log1p(-np.minimum(self.error / self.value, 1)))

    def log1p(self):
        return _rounded(
            np.log1p(self.value), self.error / (1 + np.maximum(self.value - self.error, 0))
        )

    def tanh(self):
        value, nearest = np.tanh(self.value), np.maximum(abs(self.value) - self.error, 0)
        # XLA's is a rational approximation that is good to several roundings, and exact far out.
        error = self.error / np.cosh(nearest) ** 2 + 2 * UNIT * abs(value)
        return Bounded(value, np.where(np.isinf(self.value) | (nearest > 20), 0, error))

    def add_error(self, error):
        return Bounded(self.value, self.error + error)

    def stored_as(self, dtype):
        limits = jnp.finfo(dtype)
        floor = 4 * max(float(limits.smallest_subnormal), SMALLEST)
        size = abs(self.value) + self.error
        error = self.error + float(limits.eps) / 2 * size + floor
        # Terms that are large enough to bring this much rounding may overflow a partial sum.
        overflows = np.maximum(size, self.error / float(limits.eps)) > float(limits.max)
        return Bounded(self.value, np.where(overflows, np.inf, error))


def sum_depth(length):
    """Roundings in a long sum mostly cancel, so they grow as the logarithm of its length."""
    return 1 + np.log2(max(length, 1)) / 2


def exact(x):
    if isinstance(x, Bounded):
        return x
    x = np.asarray(x).astype(np.float64)
    return Bounded(x, np.zeros_like(x))


def where(condition, a, b):
    a, b = exact(a), exact(b)
    return Bounded(np.where(condition, a.value, b.value), np.where(condition, a.error, b.error))


def rearrange(fn, *arrays):
    """The result of a function that only moves or pads the entries."""
    return Bounded(fn(*(x.value for x in arrays)), fn(*(x.error for x in arrays)))


def _times(a, b):
    return np.where((a == 0) | (b == 0), 0, a * b)


def _total(value, error):
    """An undecided term leaves a sum undecided, even beside an infinite one."""
    return _rounded(value, error).add_error(np.where(np.isinf(error), np.inf, 0))


def _rounded(value, error):
    size = abs(value)
    error = error + UNIT * size + np.minimum(size, SMALLEST)
    error = np.where(np.isnan(error) | (size > LARGEST), np.inf, error)
    return Bounded(np.asarray(value), np.where(np.isinf(value), 0, error))
