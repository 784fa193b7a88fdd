"""The examples."""

import jax
import numpy as np
import pytest

import distill
import eval_loop
import jppl
import jppl.models
from support import get_wikitext_path, load_pretrained
from tiny_models import PASSAGE


@pytest.mark.long
def test_the_student_comes_closer_to_its_teacher(tiny_llama):
    with jax.numpy_dtype_promotion("standard"):  # Optax mixes in its int count of steps.
        before, *_, after = distill.main([f"--model={tiny_llama}", "--steps=40"])
    assert after.mean_kl < 0.9 * before.mean_kl
    assert after.model.perplexity < 0.75 * before.model.perplexity


@pytest.mark.long
def test_hugging_faces_recipe_has_the_published_token_count():
    text = eval_loop.join_wikitext_rows(get_wikitext_path().read_text("utf-8"))
    assert len(load_pretrained().encode(text)) == 287_644


def test_the_eval_loop_agrees_with_evaluate(tiny_gpt2):
    model = jppl.models.load(tiny_gpt2)
    tokens = model.encode(PASSAGE)
    chunks = np.split(tokens, range(16, len(tokens), 16))
    options = {"window": 16, "bos_id": None, "check_causal": False, "widths": (16,)}
    report = jppl.evaluate(model.apply, model.params, chunks, **options)
    summary = eval_loop.run_eval_loop(model, tokens, 16).summary()
    assert len(tokens) % 64 and summary["tokens"] == report.tokens
    assert summary["perplexity"] == pytest.approx(report.perplexity, rel=1e-5)


@pytest.mark.long
def test_train_flax_learns(tmp_path):
    import train_flax

    with jax.numpy_dtype_promotion("standard"):  # Optax mixes in its int count of steps.
        curves = train_flax.main(["--epochs", "2", "--plot", str(tmp_path / "curves.png")])
    assert curves["validation"][1] < curves["validation"][0] < 400
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
