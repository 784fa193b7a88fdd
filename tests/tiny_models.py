"""Tiny models with random weights, saved as Hugging Face saves them. Their tokens are bytes."""

import json
import os
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from support import ROOT

# On small inputs, the threads of a PyTorch reference mostly spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

BOS, TURN_START, TURN_END, VOCAB, WINDOW = 256, 257, 258, 259, 64
SPECIAL = {"<s>": BOS, "<|start|>": TURN_START, "<|end|>": TURN_END}
PASSAGE = (ROOT / "examples" / "passage.txt").read_text("utf-8")
SHARED = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": BOS}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [
        {"id": id, "content": content, "special": True}
        | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        for content, id in SPECIAL.items()
    ],
    "truncation": {"max_length": 8, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
    "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    "model": {
        "type": "BPE",
        "byte_fallback": True,
        "vocab": {f"<0x{byte:02X}>": byte for byte in range(256)} | SPECIAL,
        "merges": [],
    },
}


def copy_model(source, directory, file="config.json", **changes):
    """A copy with changes to one JSON file. A value of `...` removes its key."""
    path = shutil.copytree(source, directory, dirs_exist_ok=True) / file
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: x for key, x in content.items() if x is not ...}))
    return directory


def save_model(directory, config, shapes, shards, dtype):
    rng = np.random.default_rng(0)
    weights = {
        key: (rng.normal(size=shape) * 0.15 + (len(shape) == 1 and "weight" in key)).astype(dtype)
        for key, shape in shapes.items()
    }
    names = (
        [f"model-{i}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    weight_map = {key: names[i % shards] for i, key in enumerate(weights)}
    for name in names:
        part = {key: x for key, x in weights.items() if weight_map[key] == name}
        save_file(part, directory / name, {"format": "pt"})
    files = {
        "config.json": SHARED | config,
        "tokenizer.json": TOKENIZER,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "<s>",
        },
    }
    if shards > 1:
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": weight_map}
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    return str(directory)


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    config = {"model_type": "gpt2", "n_embd": 128, "n_head": 2, "n_layer": 2, "n_positions": WINDOW}
    kernels = {
        "ln_1": (128,),
        "ln_2": (128,),
        "attn.c_attn": (128, 384),
        "attn.c_proj": (128, 128),
        "mlp.c_fc": (128, 512),
        "mlp.c_proj": (512, 128),
    }
    parts = {f"h.{i}.{key}": shape for i in range(2) for key, shape in kernels.items()}
    shapes = {"transformer.wte.weight": (VOCAB, 128), "transformer.wpe.weight": (WINDOW, 128)}
    for key, shape in (parts | {"ln_f": (128,)}).items():
        shapes |= {f"transformer.{key}.weight": shape, f"transformer.{key}.bias": shape[-1:]}
    return save_model(tmp_path_factory.mktemp("gpt2"), config, shapes, 1, np.float32)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """Untied, sharded and in bfloat16. Each of Llama 3's three bands has a frequency."""
    config = {
        "model_type": "llama",
        "hidden_size": 48,
        "intermediate_size": 40,
        "head_dim": 16,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-3,
        "tie_word_embeddings": False,
        "rope_theta": 500.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    }
    kernels = {
        "input_layernorm": (48,),
        "post_attention_layernorm": (48,),
        "self_attn.q_proj": (64, 48),
        "self_attn.k_proj": (32, 48),
        "self_attn.v_proj": (32, 48),
        "self_attn.o_proj": (48, 64),
        "mlp.gate_proj": (40, 48),
        "mlp.up_proj": (40, 48),
        "mlp.down_proj": (48, 40),
    }
    parts = {f"model.layers.{i}.{key}": shape for i in range(2) for key, shape in kernels.items()}
    parts |= {"model.embed_tokens": (VOCAB, 48), "lm_head": (VOCAB, 48), "model.norm": (48,)}
    shapes = {f"{key}.weight": shape for key, shape in parts.items()}
    return save_model(tmp_path_factory.mktemp("llama"), config, shapes, 3, jnp.bfloat16)
