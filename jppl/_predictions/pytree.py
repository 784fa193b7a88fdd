"""The base of the dataclasses that pass through `jit`."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Self

import jax

STATIC = {"static": True}  # Field metadata, as for `jax.tree_util.register_dataclass`.


class Pytree:
    """Registers each dataclass that inherits from it as a pytree.

    `register_dataclass` does not suffice: `scale` is static if it is a number and a leaf if it is
    an array, and JAX unflattens placeholders that `__post_init__` would reject.
    """

    _number_fields: tuple[str, ...] = ()  # The fields that are static in this instance only.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, cls._unflatten, _flatten)

    @classmethod
    def _unflatten(cls, static: tuple[Any, ...], children: Iterable[Any]) -> Self:
        number_fields, *values = static
        child_names, static_names = _list_fields(cls, number_fields)  # type: ignore[arg-type]
        self = object.__new__(cls)
        vars(self).update(zip(child_names, children, strict=True), _number_fields=number_fields)
        vars(self).update(zip(static_names, values, strict=True))
        return self

    def _replace(self, **fields: Any) -> Self:
        """`dataclasses.replace` without validation."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **fields)
        return copy


@functools.cache
def _list_fields(cls: Any, number_fields: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """The names of the children and of the static fields, each with the positional ones first."""
    fields = sorted(dataclasses.fields(cls), key=lambda field: field.kw_only is True)
    static = [f.name for f in fields if f.metadata.get("static") or f.name in number_fields]
    return [field.name for field in fields if field.name not in static], static


def _flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
    child_names, static_names = _list_fields(node.__class__, node._number_fields)
    static = (node._number_fields, *[getattr(node, name) for name in static_names])
    return [getattr(node, name) for name in child_names], static


def _flatten_with_keys(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
    keys = map(jax.tree_util.GetAttrKey, _list_fields(node.__class__, node._number_fields)[0])
    children, static = _flatten(node)
    return list(zip(keys, children, strict=True)), static
