"""Finds a model's files, and reads its config and tokenizer with transformers."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import huggingface_hub.errors
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from jppl import Head
from jppl.models import _gpt2, _llama
from jppl.models._checkpoint import INDEX_FILE, Checkpoint, require_options

_FAMILIES = {"gpt2": _gpt2, **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _llama)}
_METADATA_FILES = [
    *("config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", INDEX_FILE),
]

# transformers logs this on import, and it does not apply here.
logging.getLogger("transformers").addFilter(lambda x: "PyTorch was not found" not in str(x.msg))


class Model(NamedTuple):
    """A loaded model.

    Attributes:
        apply: `apply(params, tokens, positions=None, segment_ids=None)` returns a `Head`.
        tokenizer: The tokenizer from transformers.
        bos_id: The tokenizer's BOS, or if it has none its EOS, as in lm-eval.
        window: The context length.
    """

    apply: Callable[..., Head]
    params: dict[str, Any]
    tokenizer: Any
    bos_id: int
    window: int

    def encode(self, text: str) -> np.ndarray:
        """The ids of plain text: no BOS is added, and "<|endoftext|>" in it is only text."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        """`encode` for each text, in parallel."""
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        encoded = self.tokenizer(texts, split_special_tokens=True, **options)
        return [np.array(ids, np.int32) for ids in encoded["input_ids"]]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)


def load(name: str | Path, dtype: DTypeLike | None = None) -> Model:
    """Load a GPT-2, Llama, Mistral, Qwen2 or Qwen3 model from safetensors files.

    Args:
        name: A directory, or a name on the Hugging Face hub.
        dtype: Of the weights and activations; by default float32 on a CPU, and otherwise bfloat16.

    Raises:
        ValueError: If an architecture or option is not implemented, or a file is damaged.
        OSError: If a file is missing or cannot be downloaded.
    """
    dtype = dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"`dtype` is {dtype!r}; expected a float dtype, such as 'bfloat16'.")
    is_local = Path(name).is_dir()
    try:
        directory = Path(name) if is_local else _download(str(name), _METADATA_FILES)
        config, tokenizer = _read_metadata(directory)
        build = _FAMILIES[config.model_type].prepare(config)
        absent = [x for x in Checkpoint.list_files(directory) if not (directory / x).is_file()]
        if absent and not is_local:
            _download(str(name), absent)
        checkpoint = Checkpoint(directory, dtype)
        apply, params = build(checkpoint)
        checkpoint.check_all_read()
    except (OSError, ValueError) as error:
        raise (OSError if isinstance(error, OSError) else ValueError)(f"{name}: {error}") from error
    bos_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return Model(apply, params, tokenizer, bos_id, config.max_position_embeddings)


class _ProgressBar(tqdm):
    """Shows only on a terminal, and only if there is something to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(delay=1, leave=False, disable=None)
        super().__init__(*args, **kwargs)


def _download(name: str, patterns: list[str]) -> Path:
    try:
        # One worker reuses one connection, and a large file is fetched in parallel chunks anyway.
        path = huggingface_hub.snapshot_download(
            name,
            allow_patterns=patterns,
            ignore_patterns="*/*",
            max_workers=1,
            tqdm_class=_ProgressBar,
        )
    except huggingface_hub.errors.HFValidationError as error:
        raise FileNotFoundError("there is no such directory.") from error
    except (OSError, ValueError) as error:
        raise OSError(
            f"it is not a directory, and could not be downloaded. Check the name. {error}"
        ) from error
    return Path(path)


def _read_metadata(directory: Path) -> tuple[Any, Any]:
    import transformers  # It is slow to import.

    if not (directory / "config.json").is_file():
        raise FileNotFoundError("there is no config.json.")
    raw_config, _ = transformers.PreTrainedConfig.get_config_dict(directory)
    require_options({"model_type": raw_config.get("model_type")}, model_type=tuple(_FAMILIES))
    try:
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        bpe: Any = tokenizer.backend_tokenizer.model
    except Exception as error:  # Both libraries raise many types for a malformed file.
        raise ValueError(f"its config or tokenizer cannot be read: {error}") from error
    require_options(
        vars(config), model_type=tuple(_FAMILIES), is_causal=(True,), quantization_config=(None,)
    )
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise FileNotFoundError("there is no tokenizer.json.")
    if getattr(bpe, "dropout", None):
        bpe.dropout = None  # It would make the ids random.
    return config, tokenizer
