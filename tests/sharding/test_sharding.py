"""The same call gives the one-device answer on any mesh, and moves no logits."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from numpy.testing import assert_array_equal

import jppl
import oracle
import statistics_table as table
import support
from jppl._backends.selection import use_backend
from support import BACKENDS, assert_close, cases, draw_head_batch, iter_equations

HIDDEN_SIZE, COLUMNS, VOCAB = 24, 1200, 1100
AXES = ("data", "seq", "model")

# The mesh axes of: the batch, the sequence, the vocabulary, and the kernel's rows (FSDP).
SHARDINGS = {
    "batch": ("data", None, None, None),
    "sequence": (None, "seq", None, None),
    "vocabulary": (None, None, "model", None),
    "fsdp": ("data", None, None, "data"),
    "sequence and vocabulary": (None, "model", "model", None),
    "together": ("data", "seq", "model", "data"),
}


def make_mesh(kind):
    return support.make_mesh(kind, data=2, seq=2, model=2)


@functools.cache
def inputs(prediction_type):
    """Six sequences, which not every axis divides. The devices of the last three score nothing."""
    (hidden, kernel, bias), targets, mask = draw_head_batch(0, (6, 10), HIDDEN_SIZE, COLUMNS)
    mask[3:] = False
    if prediction_type == "head":
        arrays = (hidden, kernel.at[:, VOCAB:].set(np.nan), bias)
    else:
        z = oracle.head(hidden, kernel, bias, mask, jnp)
        arrays = (jax.nn.softmax(z) if prediction_type == "probs" else z,)
    return jax.device_get(arrays), targets % VOCAB, mask


def get_specs(prediction_type, batch, sequence, vocab, fsdp):
    tokens = P(batch, sequence)
    if prediction_type == "head":
        return (P(batch, sequence, None), P(fsdp, vocab), P(vocab)), tokens, tokens
    return (P(batch, sequence, vocab),), tokens, tokens


def make_prediction(prediction_type, arrays, vocab_axis):
    if prediction_type == "head":
        return jppl.Head(*arrays, softcap=15, vocab_size=VOCAB, vocab_axis=vocab_axis)
    if prediction_type == "logits":
        return jppl.Logits(*arrays, scale=0.9, vocab_size=VOCAB, vocab_axis=vocab_axis)
    return jppl.Probs(*arrays, vocab_axis=vocab_axis) if prediction_type == "probs" else arrays[0]


def make_loss(prediction_type, vocab_axis, count):
    def loss(arrays, targets, mask):
        prediction = make_prediction(prediction_type, arrays, vocab_axis)
        return jppl.cross_entropy(
            prediction, targets, mask, label_smoothing=0.1, z_loss=0.01, denominator=count
        )

    return loss


def statistics(group, function):
    """A group of the table's statistics through one of the two functions, and a tally."""

    def make(prediction_type, vocab_axis, count):
        def fn(arrays, targets, mask):
            p = make_prediction(prediction_type, arrays, vocab_axis)
            q = p if prediction_type == "probs" else jax.tree.map(lambda x: 0.5 * x, p)
            number = jnp.where(mask, jnp.cos(targets.astype("float32")), jnp.nan)
            given = table.Arguments(
                targets, jnp.stack([targets // 2, VOCAB - 1 - targets], -1), number, q
            )
            number = jnp.nan_to_num(number)
            cotangents = {
                name: number if name != "log_probs" else jnp.stack([number, 1 - number], -1)
                for name in table.DIFFERENTIABLE
            }
            total, values = function(p, given, mask, cotangents, table.GROUPS[group])
            lengths = np.arange(COLUMNS) % 4
            tally = jppl.tally(
                p, targets, mask, groups=targets % 3, num_groups=3, token_bytes=lengths
            )
            return total, (tally, tuple(jax.tree.leaves(values)))

        return fn

    return make


def closure(prediction_type, vocab_axis, count):
    """A function that closes over a value that is differentiated."""

    def fn(arrays, targets, mask):
        p, slope = make_prediction(prediction_type, arrays, vocab_axis), jnp.tanh(arrays[2]).mean()
        loss, (tally, _) = jppl.token_loss(
            p,
            targets,
            mask,
            stats=jppl.stats.NLL(),
            fn=lambda x: x * jnp.exp(slope * x),
            denominator=count,
        )
        return loss, (tally, (jppl.sequence_perplexity(p, targets, mask)["token_nll"],))

    return fn


def only_loss(prediction_type, vocab_axis, count):
    def fn(*args):
        loss, tally = make_loss(prediction_type, vocab_axis, count)(*args)
        return loss, (tally, ())

    return fn


def get_metrics(result):
    (loss, (tally, each)), gradients = result
    summary = tally.summary()
    return loss, np.nan_to_num(np.array(list(summary.values()))[[0, 1, 4]]), each, gradients


def run_pmap(fn, args, specs, token_axes, fsdp):
    """`pmap` has no specs: cut the inputs by hand, and join the gradients again."""
    used = [a for a in AXES if any(a in spec for spec in jax.tree.leaves(specs))]

    def cut(x, spec):
        for axis in reversed(used):
            lead = x.ndim - len(spec)
            parts = np.split(x, 2, lead + tuple(spec).index(axis)) if axis in spec else [x, x]
            x = np.stack(parts)
        return x

    def join(x, spec):
        x = np.asarray(x)
        for axis in used:
            lead = x.ndim - 1 - len(spec)
            x = np.concatenate(x, lead + tuple(spec).index(axis)) if axis in spec else x[0]
        return x

    def device(*args):
        (loss, (tally, each)), gradients = jax.value_and_grad(fn, has_aux=True)(*args)
        summed = [
            jax.lax.psum(g, tuple(a for a in token_axes if a not in spec))
            for g, spec in zip(gradients, specs[0], strict=True)
        ]
        return (jax.lax.psum(loss, token_axes), (tally.psum(token_axes), each)), tuple(summed)

    for axis in reversed(used):
        device = (
            jax.pmap(device, axis, backend="cpu")
            if axis == used[0]
            else jax.vmap(device, axis_name=axis)
        )
    (loss, (tally, each)), gradients = device(*jax.tree.map(cut, args, specs))
    loss, tally = jax.tree.map(lambda x: np.asarray(x)[(0,) * len(used)], (loss, tally))
    lead = len(used) + len(specs[1])
    each = tuple(join(x, P(*specs[1], *[None] * (x.ndim - lead))) for x in each)
    return (loss, (tally, each)), jax.tree.map(join, gradients, specs[0])


def program(mode, sharding, prediction_type, make):
    """A jitted value and gradient, its placed arguments and its mesh."""
    batch, sequence, vocab, fsdp = SHARDINGS[sharding]
    if mode == "partly manual" and vocab:
        fsdp = None  # jax 0.10 cannot transpose `all_gather` of an Explicit-sharded array.
    args, specs = inputs(prediction_type), get_specs(prediction_type, batch, sequence, vocab, fsdp)
    manual = {"shard_map": AXES, "pmap": AXES, "partly manual": ("data",)}.get(mode, ())
    token_axes = tuple(a for a in (batch, sequence) if a in manual)
    # An Explicit mesh needs `vocab_axis` only to settle an axis that splits the tokens too.
    named = None if mode == "explicit" and vocab != sequence else vocab
    local = make(prediction_type, named, int(args[2].sum()))

    def gathered(arrays, *rest):
        if prediction_type == "head" and fsdp in manual:
            arrays = arrays[0], jax.lax.all_gather(arrays[1], fsdp, tiled=True), arrays[2]
        return local(arrays, *rest)

    if mode == "pmap":
        return lambda *args: run_pmap(gathered, args, specs, token_axes, fsdp), args, None

    def summed(*args):
        loss, (tally, each) = gathered(*args)
        return jax.lax.psum(loss, token_axes), (tally.psum(manual), each)

    fn = local
    explicit = mode == "explicit" or (mode == "partly manual" and sharding != "vocabulary")
    mesh = make_mesh("explicit" if explicit else "auto")
    if manual:
        seen = jax.tree.map(lambda s: P(*(a if a in manual else None for a in s)), specs)
        out_specs = (P(), (P(), seen[1]))
        fn = jax.shard_map(summed, in_specs=seen, out_specs=out_specs, axis_names=set(manual))
    args = jax.tree.map(lambda x, s: jax.device_put(x, NamedSharding(mesh, s)), args, specs)
    return jax.jit(jax.value_and_grad(fn, has_aux=True)), args, mesh


@functools.cache
def run_on_one_device(prediction_type, make):
    args = inputs(prediction_type)
    fn = jax.value_and_grad(make(prediction_type, None, int(args[2].sum())), has_aux=True)
    with use_backend(BACKENDS["reference"]):
        return get_metrics(jax.jit(fn)(*args))


JOBS = {
    "cross_entropy": only_loss,
    "closure": closure,
    "tiles' token_stats": statistics("tiles", table.compute_with_token_stats),
    "tiles' token_loss": statistics("tiles", table.compute_with_token_loss),
    "whole rows' token_loss": statistics("full rows", table.compute_with_token_loss),
}
QUICK = [
    ("explicit", "together", "head", "cross_entropy", "cpu"),
    ("explicit", "sequence and vocabulary", "head", "cross_entropy", "accelerator"),
    ("auto", "together", "array", "cross_entropy", "cpu"),
    ("pmap", "batch", "probs", "cross_entropy", "cpu"),
    ("shard_map", "together", "head", "tiles' token_loss", "cpu"),
]
# Under `pmap` a split vocabulary has no gradient, and in `shard_map` it has no whole rows.
LONG = [
    ("explicit", "fsdp", "head", "cross_entropy", "accelerator"),
    ("explicit", "sequence", "array", "cross_entropy", "cpu"),
    ("auto", "together", "head", "cross_entropy", "accelerator"),
    ("auto", "vocabulary", "probs", "cross_entropy", "accelerator"),
    ("shard_map", "vocabulary", "probs", "cross_entropy", "cpu"),
    ("partly manual", "vocabulary", "head", "cross_entropy", "cpu"),
    ("explicit", "together", "head", "closure", "cpu"),
    ("shard_map", "fsdp", "head", "closure", "accelerator"),
    ("explicit", "together", "head", "whole rows' token_loss", "accelerator"),
    ("explicit", "together", "logits", "tiles' token_stats", "cpu"),
    ("auto", "together", "head", "tiles' token_stats", "cpu"),
    ("auto", "together", "logits", "whole rows' token_loss", "accelerator"),
    ("shard_map", "together", "logits", "tiles' token_stats", "accelerator"),
    ("shard_map", "fsdp", "head", "whole rows' token_loss", "accelerator"),
    ("partly manual", "together", "head", "tiles' token_loss", "accelerator"),
    ("partly manual", "together", "logits", "tiles' token_stats", "cpu"),
    ("pmap", "fsdp", "head", "whole rows' token_loss", "accelerator"),
]


@pytest.mark.parametrize(
    ("mode", "sharding", "prediction_type", "job", "name"), cases(QUICK + LONG, QUICK)
)
def test_equals_one_device_with_small_transfers(mode, sharding, prediction_type, job, name):
    make = JOBS[job]
    fn, args, mesh = program(mode, sharding, prediction_type, make)
    with use_backend(BACKENDS[name]), jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        if make is only_loss and mode in ("explicit", "auto", "shard_map"):
            traced = fn.trace(*args)
            fn = traced.lower().compile()
            assert_loops_cannot_deadlock(
                traced.jaxpr.jaxpr, fn.as_text(), sharding, prediction_type
            )
            assert_small_transfers(fn.as_text(), mode, sharding, prediction_type)
        actual = fn(*args)
    assert_close(get_metrics(actual), run_on_one_device(prediction_type, make))


def list_collectives(text):
    """The kind of each collective in compiled HLO, and the shapes of its results."""
    kinds = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
    for result, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", text):
        for shape in re.findall(r"\[([\d,]*)\]", result):
            yield kind, tuple(int(n) for n in shape.split(",") if n)


def assert_loops_cannot_deadlock(jaxpr, text, sharding, prediction_type):
    """Only a head's vocabulary shards, which hold the same tokens, exchange anything in a loop."""
    exchanges = prediction_type == "head" and SHARDINGS[sharding][2]
    for equation, inside in iter_equations(jaxpr):
        name = equation.primitive.name
        if {"while", "scan"} & set(inside) and re.match(
            "psum|pmax|pmin|all_|ppermute|reduce_scatter", name
        ):
            assert exchanges and (name, equation.params["axis_name"]) == ("all_gather", ("model",))
    assert exchanges or not re.search(r" (all-\w+|collective-permute)[\w-]*\(.*while/body", text)


def assert_small_transfers(text, mode, sharding, prediction_type):
    """No logits, not all of the hidden states, and the kernel's gradient only once."""
    moved = list(list_collectives(text))
    wide = [(kind, s) for kind, s in moved if {COLUMNS, COLUMNS // 2} & set(s)]
    assert not [
        s
        for _, s in wide
        if len(s) > 2 or (len(s) == 2 and not {HIDDEN_SIZE, HIDDEN_SIZE // 2} & set(s))
    ]
    # Once; FSDP's axis is a reduce-scatter, and any other an all-reduce of what that leaves.
    reductions = [kind for kind, s in wide if len(s) == 2 and "reduce" in kind]
    assert len(reductions) == len(set(reductions))
    if mode == "explicit" and SHARDINGS[sharding][3] and prediction_type == "head":
        assert "reduce-scatter" in reductions
        assert not [s for kind, s in wide if kind == "all-reduce" and s[0] == HIDDEN_SIZE]
    if sharding == "sequence and vocabulary":
        assert not [s for _, s in moved if COLUMNS in s], "The kernel must stay split."
    elif mode != "auto" or sharding != "sequence":
        hidden = [s for kind, s in moved if kind == "all-gather" and s == (6, 10, HIDDEN_SIZE)]
        assert not hidden or SHARDINGS[sharding][:2] == (None, None)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "split", "prediction_type"),
    [
        ("explicit", "tokens", "logits"),
        ("auto", "vocabulary", "logits"),
        ("auto", "tokens", "head"),
    ],
)
def test_temporary_memory_does_not_grow_with_devices(kind, split, prediction_type):
    axes = ("x", None, None, None) if split == "tokens" else (None, None, "x", None)
    head = [(16, 1024, 256), (256, 32768), (32768,)]
    shapes = (
        tuple(head if prediction_type == "head" else [(16, 1024, 32768)]),
        (16, 1024),
        (16, 1024),
    )
    sizes = []
    for devices in (2, 8):
        mesh = support.make_mesh(kind, x=devices)
        arrays, tokens, _ = jax.tree.map(
            lambda s, m=mesh: NamedSharding(m, s), get_specs(prediction_type, *axes)
        )
        args = (
            tuple(
                jax.ShapeDtypeStruct(s, "float32", sharding=p)
                for s, p in zip(shapes[0], arrays, strict=True)
            ),
            jax.ShapeDtypeStruct(shapes[1], "int32", sharding=tokens),
            jax.ShapeDtypeStruct(shapes[2], "bool", sharding=tokens),
        )
        with jax.set_mesh(mesh):
            step = jax.jit(jax.grad(make_loss(prediction_type, axes[2], None), has_aux=True))
            sizes.append(step.lower(*args).compile().memory_analysis().temp_size_in_bytes)
    assert sizes[1] <= 1.02 * sizes[0]


@pytest.mark.long
@pytest.mark.parametrize(("kind", "prediction_type"), [("explicit", "logits"), ("auto", "head")])
def test_unjitted_calls_on_sharded_inputs_with_no_mesh_set(kind, prediction_type):
    mesh, specs = make_mesh(kind), get_specs(prediction_type, *SHARDINGS["together"])
    sharded = jax.tree.map(
        lambda x, s: jax.device_put(x, NamedSharding(mesh, s)), inputs(prediction_type), specs
    )

    def score(arrays, tokens, real):
        targets, mask = jppl.next_token_targets(tokens, real, segment_ids=tokens % 2)
        prediction = make_prediction(prediction_type, arrays, "model")
        tally = jppl.tally(prediction, targets, mask) + jppl.Tally.empty()
        return jppl.token_nll(prediction, targets, mask), tally.mean_nll

    assert_close(score(*sharded), score(*inputs(prediction_type)))


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "prediction_type"), [("explicit", "head"), ("explicit", "logits"), ("auto", "head")]
)
def test_vmap_over_a_sharded_axis(kind, prediction_type):
    def total(arrays, targets, mask):
        axes = ((0, None, None) if prediction_type == "head" else (0,), 0, 0)
        losses, tallies = jax.vmap(make_loss(prediction_type, None, 7), axes)(arrays, targets, mask)
        return losses.sum(), tallies.sum().mean_nll

    fn = jax.jit(jax.value_and_grad(total, has_aux=True))
    expected = fn(*inputs(prediction_type))
    with jax.set_mesh(make_mesh(kind)):
        sharded = jax.device_put(
            inputs(prediction_type), get_specs(prediction_type, *SHARDINGS["batch"])
        )
        assert_close(fn(*sharded), expected)


@pytest.mark.backends("cpu", "accelerator")
def test_shards_that_hold_only_padding_and_two_vocabulary_axes(backend):
    (z,), targets, mask = inputs("logits")
    z, targets = np.where(np.arange(COLUMNS) < 500, z, np.nan), targets % 500
    expected = oracle.nll(oracle.logits(z, vocab_size=500), targets, mask)
    with jax.set_mesh(make_mesh("explicit")):
        sharded = jax.device_put(z, P(None, None, ("seq", "model")))
        assert_close(jppl.token_nll(jppl.Logits(sharded, vocab_size=500), targets, mask), expected)

        @jax.shard_map(out_specs=P())
        def inside(z):
            shard = jppl.Logits(z, vocab_size=500, vocab_axis=("seq", "model"))
            return jppl.token_nll(shard, targets, mask)

        assert_close(jax.jit(inside)(sharded), expected)


@pytest.mark.parametrize(
    ("prediction_type", "spec", "vocab_axis", "message"),
    [
        ("array", "model", None, "looks like a vocabulary shard.*vocab_axis='model'"),
        ("probs", "model", None, "looks like a vocabulary shard"),
        ("head", "model", None, "looks like a vocabulary shard"),
        ("head", "model", "seq", "looks like a vocabulary shard"),
        ("head", "model", "modle", "'modle', but the mesh's axes are"),
        ("logits", None, "model", "columns are the same along it"),
    ],
)
def test_vocabulary_mistakes_inside_shard_map(prediction_type, spec, vocab_axis, message):
    def fn(arrays, targets, mask):
        return jppl.token_nll(make_prediction(prediction_type, arrays, vocab_axis), targets, mask)

    specs = get_specs(prediction_type, "data", None, spec, None)
    mapped = jax.shard_map(fn, mesh=make_mesh("auto"), in_specs=specs, out_specs=specs[1])
    with pytest.raises(ValueError, match=message):
        jax.jit(mapped)(*inputs(prediction_type))


def test_a_shard_under_pmap_gives_nan_for_a_target_it_lacks():
    nll = jax.pmap(lambda z: jppl.token_nll(z, [1, 7]), backend="cpu")(np.zeros((2, 2, 4)))
    assert np.isnan(np.asarray(nll)[:, 1]).all()


def test_psum_is_exact_and_does_not_count_twice():
    one = jppl.Tally.from_token_nll(np.full(1001, 2.0))
    big = jax.lax.fori_loop(0, 22, lambda _, t: t + t, one) + one

    @jax.shard_map(in_specs=P(AXES), out_specs=P())
    def fn(nll):
        return (big + jppl.Tally.from_token_nll(nll)).psum(AXES).psum("data")

    big = jax.device_get(big)
    with jax.set_mesh(make_mesh("auto")):
        summary = jax.jit(fn)(np.full(8, 2.0)).summary()
    assert_array_equal([summary["tokens"], summary["mean_nll"]], [8 * (1001 * (2**22 + 1) + 1), 2])


def test_second_derivative_of_a_head_mapped_over_an_explicit_axis():
    (hidden, kernel, _), targets, _ = draw_head_batch(0, (2, 5), vocab=101, scored=1)

    def curvature(hidden, targets):
        def loss(hidden, targets):
            return jppl.cross_entropy(jppl.Head(hidden, np.asarray(kernel)), targets)[0]

        gradient = jax.grad(lambda hidden: jax.vmap(loss)(hidden, targets).sum())
        return jax.jvp(gradient, (hidden,), (hidden,))[1]

    expected = jax.jit(curvature)(hidden, targets)
    with jax.set_mesh(make_mesh("explicit")):
        sharded = jax.device_put((np.asarray(hidden), targets), P("data"))
        assert_close(jax.jit(curvature)(*sharded), expected)


def test_columns_split_by_in_shardings_alone():
    """The types show no mesh, so jppl cannot know that XLA will partition its reduction."""
    logits, targets, mask = support.batch(0, vocab=1024)
    columns = NamedSharding(support.make_mesh("auto", model=4), P(None, None, "model"))
    with use_backend(BACKENDS["accelerator"]):
        step = jax.jit(jppl.token_nll, in_shardings=(columns, None, None))
        actual = step(np.asarray(logits), targets, mask)
    assert_close(actual, oracle.nll(oracle.logits(logits, mask), targets, mask), 1e-6)


@pytest.mark.optimised
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_extreme_rows_on_an_auto_mesh(tiled, dtype):
    logits, targets, mask = support.batch(0, (8,), 8192, dtype, scored=1)
    logits, targets[:6] = np.array(logits), 7
    logits[[0, 1, 2, 3, 4, 5], [7, 8, 7, 8, 7, 7]] = np.nan, np.nan, np.inf, np.inf, -np.inf, 40
    rows = NamedSharding(support.make_mesh("auto", data=2), P("data"))
    actual = np.array(jax.jit(lambda x: jppl.token_nll(x, targets))(jax.device_put(logits, rows)))
    assert_array_equal(actual[:5], [np.nan] * 4 + [np.inf])
    expected = oracle.nll(oracle.logits(logits[5:]), targets[5:], mask[5:])
    np.testing.assert_allclose(actual[5:], expected, rtol=1e-5, atol=1e-14)
