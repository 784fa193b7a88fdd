"""What the programs for GPUs and TPUs contain, and exporting them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppl
import oracle
import statistics_table as table
from support import array, assert_close, cases, draw_head_batch

# No side is a multiple of 128 but the hidden size.
TOKENS, HIDDEN_SIZE, VOCAB = 8229, 768, 50257


def make_prediction(prediction_type, tokens=TOKENS):
    return (
        prediction_type(array(tokens, HIDDEN_SIZE), array(HIDDEN_SIZE, VOCAB))
        if prediction_type is jppl.Head
        else prediction_type(array(tokens, VOCAB))
    )


def lower_to_text(fn, platform, *args):
    exported = jax.export.export(jax.jit(fn), platforms=[platform])(*args)
    assert exported.platforms == (platform,)
    return exported.mlir_module()


train = jax.value_and_grad(jppl.cross_entropy, has_aux=True)


def call_every_function(prediction_type, tokens):
    targets, mask = jppl.next_token_targets(tokens, tokens > 0, segment_ids=tokens // 9)
    args = prediction_type, targets, mask
    total = jppl.tally(*args, groups=tokens % 3, num_groups=3, token_bytes=np.ones(VOCAB, int))
    total = total.sum() + jppl.Tally.from_token_nll(jppl.token_nll(*args), mask)
    given = table.Arguments(
        targets, jnp.stack([targets] * 2, -1), jnp.ones(TOKENS), prediction_type
    )
    cotangents = table.draw_cotangents(np.random.default_rng(0), given, np.ones(TOKENS, bool), ())
    names = table.GROUPS["full rows"]
    return (
        (total.perplexity, total.bits_per_byte, jppl.sequence_perplexity(*args)),
        train(prediction_type, targets),
        jax.grad(lambda prediction_type: jppl.token_nll(prediction_type, targets).sum())(
            prediction_type
        ),
        table.differentiate(table.compute_with_token_loss, names=names)(
            prediction_type, given, mask, cotangents
        ),
    )


@functools.cache
def lower_function(name, platform):
    prediction_type = make_prediction(getattr(jppl, name))
    return lower_to_text(
        call_every_function, platform, prediction_type, array(TOKENS, dtype="int32")
    )


@pytest.mark.long
@pytest.mark.parametrize("name", ["Logits", "Head"])
def test_every_function_lowers_for_a_gpu(name):
    assert "exponential" in lower_function(name, "cuda")


def parse_numbers(key, text):
    actual = re.search(rf"{key} = (?:array<i64: |\[)([\d, ]*)", text)
    return [int(n) for n in re.findall(r"\d+", actual[1])] if actual else []


def parse_shapes(text):
    return [tuple(map(int, s.split("x")[:-1])) for s in re.findall(r"tensor<((?:\d+x)*)\w+>", text)]


@pytest.mark.parametrize("name", cases(["Logits", "Probs", "Head"], ["Head"]))
def test_a_tpu_gets_no_gather_or_scatter_that_indexes_inside_its_window(name):
    text = lower_function(name, "tpu")
    gathers, scatters = (re.findall(rf'"stablehlo.{op}".*', text) for op in ("gather", "scatter"))
    assert gathers and (scatters or name != "Head")
    for line in gathers:
        assert {
            parse_numbers("slice_sizes", line)[i] for i in parse_numbers("start_index_map", line)
        } == {1}, line
    for line in scatters:
        indexed, single = (
            parse_numbers(k, line) for k in ("scatter_dims_to_operand_dims", "inserted_window_dims")
        )
        assert indexed and set(indexed) <= set(single), line


def test_a_tpu_gets_aligned_matmuls():
    matmuls = re.findall(r"stablehlo.dot_general.*", lower_function("Head", "tpu"))
    sides = {side for line in matmuls for shape in parse_shapes(line) for side in shape}
    assert (
        HIDDEN_SIZE in sides and max(sides) > VOCAB and not [side for side in sides if side % 128]
    )


@pytest.mark.parametrize(("tokens", "has_buffer"), [(1000, False), (TOKENS, True)])
def test_below_one_block_no_float32_gradient_is_accumulated(tokens, has_buffer):
    text = lower_to_text(
        train, "cuda", make_prediction(jppl.Head, tokens), array(tokens, dtype="int32")
    )
    buffer = rf"stablehlo.(while|add).*tensor<{HIDDEN_SIZE}x5\d{{4}}xf32>"
    assert bool(re.search(buffer, text)) == has_buffer


@pytest.mark.parametrize(
    ("kind", "job", "shape"),
    cases(
        [
            ("logits", "train", "b, 13"),
            ("head", "train", "b, t"),
            ("head", "statistics", "b, 13"),
            ("logits", "statistics", "b, t"),
        ],
        [("logits", "train", "b, 13"), ("head", "train", "b, t")],
    ),
)
def test_exports_with_a_symbolic_batch(kind, job, shape):
    kernel = draw_head_batch(0)[0][1]

    def step(hidden, targets, mask):
        def total(hidden):
            prediction_type = jppl.Head(hidden, kernel)
            prediction_type = (
                prediction_type
                if kind == "head"
                else jppl.Logits(oracle.head(hidden, kernel, None, mask, jnp))
            )
            if job == "train":
                return jppl.cross_entropy(prediction_type, targets, mask)[0], jppl.token_nll(
                    prediction_type, targets, mask
                )
            given = table.Arguments(targets, targets[..., None], hidden[..., 0], prediction_type)
            stats = {name: row.build(given) for name, row in table.TABLE.items()}
            loss, (_, values) = jppl.token_loss(
                prediction_type, targets, mask, stats=stats, fn=lambda v: v["nll"]
            )
            return loss, values["nll"]

        return jax.grad(total, has_aux=True)(hidden)

    tokens = jax.export.symbolic_shape(shape)
    specs = (
        array(*tokens, 24, dtype="float32"),
        array(*tokens, dtype="int32"),
        array(*tokens, dtype="bool"),
    )
    exported = jax.export.export(jax.jit(step), platforms=["cpu", "cuda", "tpu"])(*specs)
    (hidden, _, _), targets, mask = draw_head_batch(0)
    z = oracle.head(hidden, kernel, None, mask)
    d_logits = (np.exp(oracle.log_probs(z)) - np.eye(701)[targets]) * mask[..., None] / mask.sum()
    expected = d_logits @ oracle.to_float64(kernel).T, oracle.nll(z, targets, mask)
    assert_close(jax.jit(exported.call)(hidden, targets, mask), expected)
