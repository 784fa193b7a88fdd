"""Input, errors and meshes of `evaluate`."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType
from numpy.testing import assert_allclose

import jppl
from toy import BOS, PARAMS, VOCAB, apply, compute_token_nll, make_corpus, make_uniform_model


@pytest.mark.long
@pytest.mark.optimised
def test_a_memmap_is_scored_in_constant_memory(tmp_path):
    peaks = []
    for length in (1000, 500_000, 4_000_000):  # The peak is reached once three rounds are alive.
        make_corpus(0, [length])[0].astype(np.uint16).tofile(path := tmp_path / str(len(peaks)))
        tracemalloc.start()
        tokens = np.memmap(path, np.uint16, "r")
        assert jppl.evaluate(apply, PARAMS, [tokens], window=1024, bos_id=BOS).tokens == length
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_a_reused_buffer_and_any_integer_dtype():
    documents, buffer = make_corpus(1, [20] * 30), np.zeros(20, np.uint8)

    def stream():
        for document in documents:
            buffer[:] = document
            yield buffer

    clean = jppl.evaluate(apply, PARAMS, documents, window=8, bos_id=BOS)
    for same in (stream(), [d.tolist() for d in documents], jnp.array(documents)):
        assert jppl.evaluate(apply, PARAMS, same, window=8, bos_id=BOS) == clean


@pytest.mark.parametrize(
    ("documents", "options", "message"),
    [
        ([[], [BOS, 1], [BOS, 2]], {}, "Document 1 already starts with the BOS"),
        ([[1], [1] * 20 + [VOCAB]], {}, f"Id {VOCAB}, token 20 of document 1, is outside"),
        ([[1, -100]], {}, "Id -100, token 1 of document 0"),
        ([np.array([1, 2**32 + 1])], {}, "Id 4294967297, token 1"),
        ([[VOCAB, 1]], {"bos_id": None}, "token 0 of document 0, is outside"),
        ([[1]], {"bos_id": VOCAB}, "`bos_id` is .* outside"),
        ([[1]], {"stride": 9, "repeat_bos": False}, "would skip tokens.*at most 8"),
        ([[1]], {"stride": 8}, "repeated BOS. Pass at most 7"),
        ([[1]], {"stride": 0}, "`stride` is 0"),
        ([[1]], {"window": 1}, "`window` is 1"),
        ([[1]], {"batch_size": 0}, "`batch_size` is 0"),
        ([], {}, "corpus is empty"),
        ([[], [1]], {"bos_id": None}, "corpus is empty: its 2 document"),
        (np.array([1, 2]), {}, r"pass `\[tokens\]`"),
        (["some text"], {}, "Document 0 is text"),
        ([[1], [0.5]], {}, "Document 1 has .* dtype float64"),
        ([[[1, 2]]], {}, r"Document 0 has shape \(1, 2\)"),
        ([jppl.Document([1], b"x")], {}, "`text` of type bytes"),
        ([jppl.Document([1], num_bytes=-1)], {}, "`num_bytes` -1"),
        ([jppl.Document([1], group=(1, (2,)))], {}, "`group`"),
        ([jppl.Document([1], id=1.5)], {}, "`id` 1.5"),
        ([[1], jppl.Document([], "Some text.")], {}, "Document 1 has text but no token"),
        ([jppl.Document([1], num_bytes=3, target_mask=[0])], {}, "has text but no token"),
        ([[1], jppl.Document([1], "a\ud800")], {}, "Document 1 .* surrogate .* `text`"),
        ([[1], jppl.Document([1], group="\udc80")], {}, "Document 1 .* surrogate .* `group`"),
        ([jppl.Document([1, 2], target_mask=[1])], {}, r"`target_mask` of shape \(1,\)"),
        ([jppl.Document([1, 2], target_mask=[-100, 2])], {}, "`labels != -100`"),
        ([[1, 2, 3, 9, 9, 9, 9], [4, 9, 9, 9, 9, 9, 9]], {}, "look padded to 7 tokens with id 9"),
        ([[9, 9, 9, 9, 1, 2], [9, 9, 9, 9, 9, 3]], {}, "look padded"),
        ([[1]], {"window": 2**24 + 1}, "at most 16,777,216"),
        ([[1]], {"widths": (4,)}, "no row that holds a `window` of 8"),
        ([[1]], {"window": None}, "`window` is None"),
        ([[1]], {"batch_size": None}, "`batch_size` is None"),
        ([[1]], {"widths": (None,)}, "`widths` is None"),
        ([jppl.Document([BOS, 1], id="a")], {}, "Document 'a' already starts with the BOS"),
        ([jppl.Document([1, VOCAB], id="a")], {}, "token 1 of document 'a', is outside"),
        ([jppl.Document([0.5], id="a")], {}, "Document 'a' has shape"),
        ([jppl.Document([], "x", id="a")], {}, "Document 'a' has .* no "),
        ([np.ma.masked_equal([1, 9, 2], 9)], {}, "masked ids between"),
        ([[1]], {"widths": 8}, "`widths` is 8"),
    ],
)
def test_bad_input_is_named(documents, options, message):
    with pytest.raises(ValueError, match=message):
        jppl.evaluate(apply, PARAMS, documents, **{"window": 8, "bos_id": BOS, **options})


def test_a_broken_model_is_named():
    def run(model):
        return jppl.evaluate(model, None, [[1, 2], [1, 2, 3, 4]], window=8, bos_id=BOS)

    with pytest.raises(ValueError, match="At token 3 of document 1, the logits hold NaN"):
        run(lambda _, t: jnp.where(t[..., None] == 3, jnp.nan, jnp.zeros((*t.shape, 5))))
    with pytest.raises(AssertionError, match=r"expected \(B, T, V\)"):
        run(lambda _, t: jnp.zeros((len(t), 5)))
    for wrap in (lambda z: (z, None), lambda z: {"logits": z}):
        with pytest.raises(TypeError, match="`apply` returned a"):
            run(lambda _, t, wrap=wrap: wrap(jnp.zeros((*t.shape, 5))))


def test_a_model_may_hold_numpy_constants():
    def model(_, tokens):
        return jppl.Head(jnp.ones((*tokens.shape, 2)), np.zeros((2, 5), np.float32))

    assert jppl.evaluate(model, None, [[1, 2]], window=4, bos_id=0).perplexity == pytest.approx(5)


def test_a_model_of_one_shape_gets_an_error_with_a_working_fix():
    def model(params, tokens):
        return apply(params, tokens.reshape(4, 64))

    documents, options = make_corpus(0, [2, 90]), {"window": 64, "bos_id": BOS}
    with pytest.raises(TypeError, match=r"pass `widths=\(length,\)` and its `batch_size`"):
        jppl.evaluate(model, PARAMS, documents, **options)
    actual = jppl.evaluate(model, PARAMS, documents, widths=(64,), batch_size=4, **options)
    assert_allclose(
        actual.mean_nll, jppl.evaluate(apply, PARAMS, documents, **options).mean_nll, 1e-6
    )


def test_a_chat_that_begins_with_the_bos_gets_an_error_with_a_working_fix():
    tokens, mask = np.array([BOS, 5, 6, BOS, 7, 8]), np.array([0, 0, 0, 0, 1, 1])

    def run(start, bos_id):
        chat = jppl.Document(tokens[start:], num_bytes=4, target_mask=mask[start:])
        return jppl.evaluate(apply, PARAMS, [chat], window=8, bos_id=bos_id).summary()

    with pytest.raises(ValueError, match=r"`tokens\[1:\]` and `target_mask\[1:\]`.*`bos_id=None`"):
        run(0, BOS)
    assert run(1, BOS) == run(0, None) and run(0, None)["bits_per_byte"] > 0


def test_what_only_resembles_padding_is_scored():
    padded = [[1, 2, 9, 9, 9, 9], [4, 9, 9, 9, 9, 9]]
    marked = [jppl.Document(row, target_mask=[1] * 6) for row in padded]
    chunks = [[1, 2, 3, 4, 5, 6]] * 3 + padded
    for documents in (marked, chunks, [[9, 2, 9, 9, 9, 9]] * 2, [[9] * 6] * 2, [[1] * 12, *padded]):
        assert (
            jppl.evaluate(make_uniform_model(10), None, documents, window=8, bos_id=BOS).tokens
            >= 12
        )


def test_every_prediction_type():
    def logits(params, tokens):
        head = apply(params, tokens)
        return head.hidden @ head.kernel

    predictions = [logits, lambda *a: jppl.Probs(jax.nn.softmax(logits(*a))), apply]
    actual = [
        jppl.evaluate(f, PARAMS, make_corpus(0, [50]), window=8, bos_id=BOS) for f in predictions
    ]
    assert_allclose([report.mean_nll for report in actual], actual[-1].mean_nll, rtol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize(("split", "pack"), [(None, False), ("alike", True), ("reversed", False)])
def test_on_a_mesh(kind, split, pack):
    mesh = jax.make_mesh((4, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu"))
    params = dict(PARAMS)
    if split:
        devices = mesh.devices[::-1, ::-1] if split == "reversed" else mesh.devices
        own = jax.sharding.Mesh(devices, mesh.axis_names, mesh.axis_types)
        params["kernel"] = jax.device_put(PARAMS["kernel"], NamedSharding(own, P(None, "model")))
    documents, options = make_corpus(2, [3, 500, 41, 0, 17]), {"window": 40, "bos_id": BOS}
    actual = jppl.evaluate(apply, params, documents, mesh=mesh, batch_size=5, pack=pack, **options)
    expected = jppl.evaluate(apply, PARAMS, documents, **options)
    assert_allclose(actual.by_document["total_nll"], expected.by_document["total_nll"], rtol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_split_weights_in_a_closure_with_and_without_the_mesh(kind):
    mesh = jax.make_mesh((2,), ("model",), (kind,), devices=jax.devices("cpu")[:2])
    kernel = jax.device_put(PARAMS["kernel"], NamedSharding(mesh, P(None, "model")))

    def run(kernel, **options):
        def model(params, tokens):
            jax.random.bits(params["key"])
            return apply({**params, "kernel": kernel}, tokens)

        params = {"embedding": PARAMS["embedding"], "key": jax.random.key(0)}
        return jppl.evaluate(model, params, make_corpus(0, [20]), window=32, bos_id=BOS, **options)

    with jax.set_mesh(mesh):
        inside = run(kernel)
    actual = [each.mean_nll for each in (inside, run(kernel), run(kernel, mesh=mesh))]
    assert_allclose(actual, run(PARAMS["kernel"]).mean_nll, rtol=1e-5)


def test_the_bar_shows_only_when_it_should(capsys):
    jppl.evaluate(apply, PARAMS, [[1, 2, 3]], window=8, bos_id=BOS)
    assert not capsys.readouterr().err
    jppl.evaluate(apply, PARAMS, [[1, 2, 3]], window=8, bos_id=BOS, progress=True)
    assert "/3.00 [" in capsys.readouterr().err


def test_disable_jit_gives_the_model_concrete_arrays():
    def model(params, tokens):
        return apply(params, np.asarray(tokens))

    (tokens,) = make_corpus(0, [7])
    with jax.disable_jit():
        report = jppl.evaluate(model, PARAMS, [tokens], window=8, bos_id=BOS)
    assert_allclose(report.total_nll, compute_token_nll(tokens, 8, 7, BOS, True)[0].sum(), 1e-5)


@pytest.mark.parametrize("indices", [[0, 1], [70, 99]])
def test_rows_that_start_with_the_bos_by_chance_are_scored_as_they_are(indices):
    rows = np.array(make_corpus(0, [8] * 100))
    rows[indices, 0] = BOS
    expected = [compute_token_nll(row, 8, 7, BOS, True)[0].sum() for row in rows]
    scored = jppl.score(apply, PARAMS, iter(rows), window=8, bos_id=BOS)
    assert_allclose([document.total_nll for document in scored], expected, 1e-5)


def test_a_doubled_bos_is_rejected_before_any_result():
    documents = ([BOS, *tokens] for tokens in make_corpus(0, [300] * 50))
    with pytest.raises(ValueError, match="starts with the BOS"):
        next(jppl.score(apply, PARAMS, documents, window=8, bos_id=BOS, batch_size=1))


def test_masked_arrays_lose_their_padding():
    rows = np.ma.masked_equal([[1, 2, 3, 4], [5, 6, 9, 9], [9, 7, 8, 9], [9, 9, 9, 9]], 9)
    documents = [*rows, jppl.Document(rows[2], target_mask=[1, 0, 1, 1])]
    clean = [[1, 2, 3, 4], [5, 6], [7, 8], [], jppl.Document([7, 8], target_mask=[0, 1])]
    actual, expected = (
        jppl.evaluate(apply, PARAMS, x, window=8, bos_id=BOS) for x in (documents, clean)
    )
    assert actual == expected


@pytest.mark.parametrize("others", [[], [[3, 4, 9, 9, 9, 9], *[[1, 2, 3, 4, 5, 6]] * 9]])
def test_duplicates_that_end_in_a_run_are_not_padding(others):
    documents = [[1, 2, 9, 9, 9, 9]] * 2 + others
    report = jppl.evaluate(make_uniform_model(10), None, documents, window=8, bos_id=BOS)
    assert report.tokens == 6 * len(documents)
