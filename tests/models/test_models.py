"""`jppl.models.load`: against transformers, packed against unpacked, and what it rejects."""

import shutil
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
import scipy.special
import tokenizers
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import jppl
from jppl.models import load
from jppl.models._attention import attend
from tiny_models import BOS, TURN_START, VOCAB, copy_model

TOKENS = np.random.default_rng(0).integers(0, VOCAB, (2, 300))
LLAMA_SIZES = {
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 300,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 150, "max_window_layers": 1}
LINEAR_ROPE = {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}
CONFIGS = {
    "gpt2": {"n_embd": 48, "n_head": 3, "n_layer": 2, "n_inner": 40, "layer_norm_epsilon": 1e-3},
    "llama": LLAMA_SIZES
    | {"attention_bias": True, "mlp_bias": True, "rope_parameters": LINEAR_ROPE},
    "mistral": LLAMA_SIZES | {"sliding_window": 7, "head_dim": 16},
    "qwen2": LLAMA_SIZES | SLIDING | {"tie_word_embeddings": True},
    "qwen3": LLAMA_SIZES | SLIDING | {"attention_bias": True, "head_dim": 16},
}


@pytest.fixture(params=["tiny_gpt2", "tiny_llama"])
def directory(request):
    return request.getfixturevalue(request.param)


def compute_logits(directory):
    model = load(directory)
    return jax.jit(model.apply)(model.params, TOKENS[:, : model.window]).logits()


def assert_matches_transformers(directory):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    reference = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float64)
    actual = compute_logits(directory)
    expected = reference(torch.tensor(TOKENS[:, : actual.shape[1]])).logits.detach().numpy()
    assert expected.std() > 0.5
    assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.lm_eval
@pytest.mark.parametrize("family", CONFIGS)
def test_each_family_has_the_logits_of_transformers(family, tiny_llama, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCAB, **CONFIGS[family])
    reference = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for name, weight in reference.named_parameters():
        torch.nn.init.normal_(weight, float(weight.ndim == 1 and "weight" in name), 0.15)
    reference.save_pretrained(tmp_path)
    for path in Path(tiny_llama).glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    assert_matches_transformers(tmp_path)


@pytest.mark.lm_eval
@pytest.mark.parametrize(
    ("fixture", "changes"),
    [
        ("tiny_gpt2", {"n_head": ..., "num_attention_heads": 4}),
        ("tiny_llama", {}),
        ("tiny_llama", {"original_max_position_embeddings": 16}),
        ("tiny_llama", {"max_position_embeddings": ..., "rms_norm_eps": ..., "rope_theta": ...}),
        ("tiny_llama", {"tie_word_embeddings": True, "sliding_window": 5}),
    ],
    ids=str,
)
def test_defaults_and_aliases_are_those_of_transformers(fixture, changes, request, tmp_path):
    assert_matches_transformers(copy_model(request.getfixturevalue(fixture), tmp_path, **changes))


@pytest.mark.lm_eval
@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_a_tied_checkpoint_with_a_stored_head(keeps_embedding, tiny_gpt2, tmp_path):
    path = copy_model(tiny_gpt2, tmp_path, tie_word_embeddings=True) / "model.safetensors"
    weights = load_file(path)
    weights["lm_head.weight"] = weights["transformer.wte.weight"][::-1].copy()
    if not keeps_embedding:
        del weights["transformer.wte.weight"]
    save_file(weights, path, {"format": "pt"})
    assert ("head" in load(tmp_path).params) == keeps_embedding
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize("seed", range(4))
def test_attention_matches_a_dense_float64_oracle(seed):
    rng = np.random.default_rng(seed)
    length, window = rng.integers(260, 500), [None, 140, 1, 129][seed]
    q, k, v = (rng.normal(size=(2, length, heads, 4)).astype("float32") for heads in (4, 2, 2))
    segments = 1 + np.cumsum(rng.random((2, length)) < [[0.02], [0.002]], 1) if seed < 3 else None
    distance = np.arange(length)[:, None] - np.arange(length)
    is_visible = ((distance >= 0) & (distance < (window or length)))[None]
    if segments is not None:
        is_visible = is_visible & (segments[:, :, None] == segments[:, None])
    scores = np.einsum("bqhe,bthe->bhqt", q, k.repeat(2, 2), dtype=float)
    weights = scipy.special.softmax(np.where(is_visible[:, None], scores, -np.inf), -1)
    expected = np.einsum("bhqt,bthe->bqhe", weights, v.repeat(2, 2)).reshape(2, length, -1)
    assert_allclose(jax.jit(attend)(q, k, v, segments, window), expected, atol=1e-5)


def test_a_packed_document_is_predicted_as_it_is_alone(directory):
    model = load(directory)
    length = min(model.window, 300)  # The second document then crosses a block boundary.
    tokens, boundary = TOKENS[:1, :length], length * 2 // 3
    is_second = (np.arange(length) >= boundary)[None]
    apply, positions = jax.jit(model.apply), np.arange(length) - boundary * is_second
    packed = apply(model.params, tokens, positions, 1 + is_second).logits()
    alone = apply(model.params, np.concatenate([tokens, np.roll(tokens, -boundary)])).logits()
    assert_allclose(packed[0, :boundary], alone[0, :boundary], atol=1e-4)
    assert_allclose(packed[0, boundary:], alone[1, : length - boundary], atol=1e-4)


def test_bfloat16_reaches_the_head_and_passes_the_causality_checks(directory):
    model = load(directory, "bfloat16")
    head = jax.eval_shape(model.apply, model.params, TOKENS[:, :9])
    assert head.hidden.dtype == head.kernel.dtype == "bfloat16"
    documents, options = TOKENS[:, :60] % BOS, {"window": 64, "bos_id": BOS, "pack": True}
    actual, expected = (
        jppl.evaluate(each.apply, each.params, documents, **options).mean_nll
        for each in (model, load(directory, "float32"))
    )
    assert actual == pytest.approx(expected, rel=1e-2) and actual != expected


def test_special_tokens_in_plain_text_are_text(tiny_llama):
    text = "<s> is no BOS here, nor is <|start|> a turn, and é is two bytes."
    assert load(tiny_llama).encode(text).tolist() == list(text.encode())


@pytest.mark.parametrize(("bos", "expected"), [("<|start|>", TURN_START), (None, BOS)])
def test_the_bos_is_the_tokenizers_or_else_its_eos(bos, expected, tiny_llama, tmp_path):
    copy_model(tiny_llama, tmp_path / "a", bos_token_id=0)
    copy_model(tmp_path / "a", tmp_path / "b", "tokenizer_config.json", bos_token=bos)
    assert load(tmp_path / "b").bos_id == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, [4, 4]),
        ({"tokenizer_class": "PreTrainedTokenizerFast"}, [3, 4]),
    ],
)
def test_a_prefix_space_is_applied_and_bpe_dropout_is_not(config, expected, tiny_gpt2, tmp_path):
    copy_model(tiny_gpt2, tmp_path, "tokenizer_config.json", **config)
    vocab = {token: id for id, token in enumerate(["a", "b", "Ġ", "ab", "Ġab", "<s>"])}
    bpe = tokenizers.models.BPE(vocab, [("a", "b"), ("Ġ", "ab")], dropout=1.0)
    tokenizer = tokenizers.Tokenizer(bpe)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert load(tmp_path).encode("ab ab").tolist() == expected


def test_a_cached_sharded_model_loads_offline(tiny_llama, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--tests--sharded", "a" * 40
    shutil.copytree(tiny_llama, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    jax.tree.map(
        np.testing.assert_array_equal, load("tests/sharded").params, load(tiny_llama).params
    )
    with pytest.raises(OSError, match="tests/absent: it is not a directory, and could not be"):
        load("tests/absent")


@pytest.mark.parametrize(
    ("fixture", "changes", "message"),
    [
        ("tiny_llama", {"model_type": "gemma"}, "`model_type` is 'gemma'"),
        ("tiny_llama", {"model_type": "unheard_of"}, "`model_type` is 'unheard_of'"),
        ("tiny_llama", {"hidden_act": "gelu"}, "`hidden_act` is 'gelu'"),
        ("tiny_llama", {"is_causal": False}, "`is_causal` is False"),
        ("tiny_llama", {"partial_rotary_factor": 0.5}, "`partial_rotary_factor` is 0.5"),
        ("tiny_llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "is 'dynamic'"),
        ("tiny_llama", {"quantization_config": {"bits": 4}}, "`quantization_config`"),
        ("tiny_llama", {"attention_bias": True}, "lacks the weight layers.0.self_attn.q_proj.bias"),
        ("tiny_llama", {"num_hidden_layers": 1}, "has the weight model.layers.1"),
        ("tiny_llama", {"num_key_value_heads": 4}, r"k_proj.weight has shape \(32, 48\)"),
        ("tiny_llama", {"hidden_size": "wide"}, "config or tokenizer cannot be read"),
        ("tiny_gpt2", {"n_head": ...}, "`n_head` = 12 does not divide"),
        ("tiny_gpt2", {"tie_word_embeddings": False}, "lacks the weight lm_head"),
        ("tiny_gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx` is True"),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_rejected_by_name(fixture, changes, message, request, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(copy_model(request.getfixturevalue(fixture), tmp_path, **changes))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(name, tiny_gpt2, tmp_path):
    path = copy_model(tiny_gpt2, tmp_path, "tokenizer_config.json", tokenizer_class=...) / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises((ValueError, OSError), match=path.stem):
        load(tmp_path)
    path.unlink()
    with pytest.raises(OSError, match=f"there is no {name}"):
        load(tmp_path)
