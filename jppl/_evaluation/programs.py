"""A compilation cache keyed by the lowered program, so that it never holds stale weights.

`jit` keys on a function's identity: it would reuse the weights that a closure held earlier, and
recompile for a new lambda. Here each call traces again, and passes constants as arguments.
"""

import functools
import hashlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax


@jax.tree_util.register_static
class _CacheEntry:
    compiled: Any = None


@functools.partial(jax.jit, static_argnums=0)
def _get_cache_entry(key: object) -> _CacheEntry:
    """JAX caches the trace for each `key`, so it bounds this cache and `clear_caches` frees it."""
    return _CacheEntry()


class Program(NamedTuple):
    run: Callable[[Any], Any]
    is_low_precision: bool  # It has a float dtype narrower than float32.
    samples_bernoulli: bool


def compile_program(function: Callable[..., Any], arrays: Any, batch: Any, put: Any) -> Program:
    """Compile `function(arrays, batch)`. `put` transfers a constant to the devices."""
    if jax.config.jax_disable_jit:  # The model then sees concrete arrays, as a debugger needs.
        function(arrays, batch)
        return Program(functools.partial(function, arrays), True, False)
    jaxpr, output = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(arrays, batch)
    inputs, count = [*map(put, jaxpr.consts), *arrays], len(jaxpr.consts)

    def corpus_step(*args: Any) -> Any:
        return jax.core.eval_jaxpr(jaxpr.jaxpr, args[:count], *args[count:])

    # If unused arguments were dropped, programs that read different ones could have equal text.
    lowered = jax.jit(corpus_step, keep_unused=True).lower(*inputs, batch)
    text = lowered.as_text()
    formats = tuple(getattr(x, "format", None) for x in (*inputs, batch))
    # A Python callback, or a constant that JAX passes implicitly, is state that the text omits.
    has_state = re.search(r"callback|is_host_transfer|jax\.const", text)
    key = hashlib.sha256(text.encode()).digest(), formats
    entry = _CacheEntry() if has_state else _get_cache_entry.eval_shape(key)
    entry.compiled = entry.compiled or lowered.compile()
    structure = jax.tree.structure(output)
    return Program(
        lambda batch: jax.tree.unflatten(structure, entry.compiled(*inputs, batch)),
        bool(re.search(r"[<x](bf16|f16|f[468]E\w+)>|precision_type = (tf32|b?f16)", text)),
        "bernoulli" in text,
    )
