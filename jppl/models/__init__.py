"""Pretrained GPT-2 and Llama-family models in plain JAX. Requires the `hf` extra."""

from jppl.models._loading import Model, load

__all__ = ["Model", "load"]
