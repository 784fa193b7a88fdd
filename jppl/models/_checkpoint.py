"""Reads and validates a model's safetensors files."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from jax import Array
from jax.typing import DTypeLike

INDEX_FILE = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_BUFFERS = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")

Shape = tuple[int, ...]


def require_options(config: Mapping[str, Any], **supported: tuple[Any, ...]) -> None:
    for key, values in supported.items():
        if key in config and config[key] not in values:
            raise ValueError(
                f"`{key}` is {config[key]!r}; jppl implements {', '.join(map(repr, values))}."
            )


class Checkpoint:
    """Weights by name, without the base model's prefix. Each is read once, when it is needed."""

    def __init__(self, directory: Path, dtype: DTypeLike) -> None:
        self._dtype, self._unread = dtype, {}
        for name in self.list_files(directory):
            if not (directory / name).is_file():
                raise FileNotFoundError(f"there is no {name}. jppl reads only safetensors files.")
            try:
                file: Any = safetensors.safe_open(directory / name, "numpy")
            except safetensors.SafetensorError as error:
                raise ValueError(f"{name} is damaged: {error}") from error
            for key in file.keys():  # noqa: SIM118
                self._unread[re.sub(r"^(transformer|model)\.", "", key)] = file, key

    @staticmethod
    def list_files(directory: Path) -> list[str]:
        if (directory / _SINGLE_FILE).is_file() or not (directory / INDEX_FILE).is_file():
            return [_SINGLE_FILE]
        index = json.loads((directory / INDEX_FILE).read_bytes())
        return sorted(set(index.get("weight_map", {}).values()))

    def read(self, name: str, shape: Shape) -> Array:
        return self._to_device(self._read_array(name, shape))

    def read_layers(self, prefix: str, count: int, shapes: Mapping[str, Shape]) -> dict[str, Array]:
        """Each named weight of every layer, stacked on axis 0."""
        return {
            name: self._to_device(
                np.stack([self._read_array(f"{prefix}.{i}.{name}", shape) for i in range(count)])
            )
            for name, shape in shapes.items()
        }

    def read_embeddings(self, name: str, shape: Shape, is_tied: bool) -> dict[str, Array]:
        """The "embedding", and a "head" if it differs.

        As in transformers, either of two tied matrices may be absent, and if both are stored and
        differ, they are not tied.
        """
        names = [key for key in (name, "lm_head.weight") if key in self._unread or not is_tied]
        embedding, *head = (self._read_array(key, shape) for key in names or [name])
        arrays = {"embedding": embedding}
        if head and not np.array_equal(embedding.view(np.uint8), head[0].view(np.uint8)):
            arrays["head"] = head[0]
        return {key: self._to_device(array) for key, array in arrays.items()}

    def check_all_read(self) -> None:
        for _, key in self._unread.values():
            if not _BUFFERS.search(key):
                raise ValueError(f"it has the weight {key}, which its config does not use.")

    def _read_array(self, name: str, shape: Shape) -> np.ndarray:
        if name not in self._unread:
            raise ValueError(f"it lacks the weight {name}, which its config requires.")
        file, key = self._unread.pop(name)
        header = file.get_slice(key)
        require_options({key: header.get_dtype()}, **{key: ("BF16", "F16", "F32", "F64")})
        if (actual := tuple(header.get_shape())) != shape:
            raise ValueError(f"{key} has shape {actual}, but its config implies {shape}.")
        return file.get_tensor(key)

    def _to_device(self, array: np.ndarray) -> Array:
        return jax.device_put(array.astype(self._dtype, copy=False))
