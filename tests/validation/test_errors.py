"""Each mistake gets a message that gives its fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jppl
from jppl.stats import JSD, KL, NLL, Custom, Entropy, LogProbs, TopK

X, T = np.zeros((2, 5, 7), np.float32), np.zeros((2, 5), np.int32)
H, W = np.zeros((2, 5, 3), np.float32), np.zeros((3, 7), np.float32)


def call_token_stats(stats, targets=T):
    return jppl.token_stats(X, targets, stats=stats)


def call_token_loss(fn, **options):
    return jppl.token_loss(jppl.Head(H, W), T, stats=NLL(), fn=fn, **options)


ASSERTIONS = [
    (lambda: jppl.token_nll(X, T[:, 1:]), r"\(2, 4\); expected \(2, 5\).*next_token_targets"),
    (lambda: jppl.token_nll(X[:, :-1], T), "next_token_targets"),
    (lambda: jppl.perplexity(T, X), "swapped"),
    (lambda: jppl.perplexity(T.tolist(), X.tolist()), "swapped"),
    (lambda: jppl.eager.perplexity(T, X), "swapped"),
    (lambda: jppl.tally(X, X), "one-hot.*argmax"),
    (lambda: jppl.token_nll(X.swapaxes(1, 2), T), r"\(B, V, T\).*moveaxis"),
    (lambda: jppl.token_nll(X, T.astype(np.float32)), "`targets` has dtype float32.*astype"),
    (lambda: jppl.token_nll(X, T > 0), "`targets` has dtype bool.*If it is the mask"),
    (lambda: jppl.token_nll(X, jppl.next_token_targets(T)), "unpack it"),
    (lambda: jppl.next_token_targets(T, 0), "For a pad id"),
    (lambda: jppl.token_nll({"logits": X}, T), "`logits` is a dict"),
    (lambda: jppl.token_nll(jppl.Head(H, {"kernel": W}), T), "`kernel` is a dict"),
    (lambda: jppl.token_nll(jppl.Head(X, W + np.zeros((2, 1, 1))), T), "outside the `vmap`"),
    (lambda: jppl.token_nll(jppl.Head(X, W[:, :6]), T), r"The order is \(hidden, kernel\)"),
    (lambda: jppl.token_nll(X, T, T[:1]), r"`mask` has shape \(1, 5\).*broadcast"),
    (lambda: jppl.token_nll(X[..., :0], T), "last axis"),
    (lambda: jppl.token_nll(1.0, 0), "last axis"),
    (lambda: jppl.token_nll(jppl.Head(H, W.T), T), "Head.tied"),
    (lambda: jppl.token_nll(jppl.Head.tied(H, W), T), r"Head\(hidden, kernel\)"),
    (lambda: jppl.token_nll(jppl.Head(H, W, np.zeros(3)), T), "`bias` has shape"),
    (lambda: jppl.token_nll(jppl.Logits(X, scale=np.ones(7)), T), "`scale` has shape"),
    (lambda: jppl.cross_entropy(X, T, weights=np.ones(7)), "`weights` has shape"),
    (lambda: jppl.cross_entropy(X, T, denominator=np.ones(2)), "`denominator` has shape"),
    (lambda: jppl.tally(X, T, groups=T[0], num_groups=2), "for each sequence"),
    (lambda: jppl.tally(X, T, token_bytes=T), "table of the whole vocabulary"),
    (lambda: jppl.token_kl(X, X[..., :6]), "give it a `vocab_size`"),
    (lambda: jppl.token_kl(X, X[:1]), "token axes"),
    (lambda: jppl.Tally.empty() + jppl.Tally.empty(3), r"Tally.empty\(num_groups\)"),
    (lambda: jppl.next_token_targets(X), "`tokens` has dtype"),
    (lambda: call_token_loss(lambda x: x * jnp.ones(2)), r"`fn` returned shape \(2,\).*one token"),
    (lambda: call_token_loss(lambda x: (x, x)), "`fn` returned a tuple"),
    (lambda: call_token_loss(lambda x: None), "`fn` returned a NoneType"),
    (
        lambda: call_token_loss(jnp.add, args=(X[:, 0, 0],)),
        r"`args\[0\]` has shape \(2,\).*token axes",
    ),
    (lambda: call_token_loss(jnp.add, args=(0.5,)), r"`args\[0\]` is a float"),
    (lambda: call_token_loss(jnp.where, args=(T, {"old": W})), r"`args\[1\]\['old'\]` has shape"),
    (lambda: call_token_loss(abs, weights=W), "`weights` has shape"),
    (lambda: call_token_stats(Custom(jnp.exp)), r"Custom's `fn` returned shape \(7,\)"),
    (lambda: call_token_stats(Custom(jnp.dot, W[0])), r"Custom's args\[0\]` has shape.*close over"),
    (lambda: call_token_stats(LogProbs([0, 1])), "`ids` has shape.*broadcast"),
    (lambda: call_token_stats(LogProbs(T)), "`ids` has shape"),
    (lambda: call_token_stats(LogProbs(X)), "`ids` has dtype float32"),
    (lambda: call_token_stats(JSD(X[..., :6])), "give it a `vocab_size`"),
    (lambda: jppl.token_nll(jppl.Logits(X, temperature=X[0, :, 0]), T), "`temperature` has shape"),
    (lambda: jppl.token_nll(jppl.Head(H, W, kernel_scale=W), T), "`kernel_scale` has shape"),
    (lambda: jppl.token_nll(jppl.Head(H, W.astype("uint8"), kernel_scale=W[0]), T), "dtype uint8"),
]

VALUE_ERRORS = [
    (lambda: jppl.token_nll((X, None), T), r"`logits\[1\]` is None"),
    (lambda: jppl.Logits(X, softcap=0), "`softcap` is 0"),
    (lambda: jppl.Logits(X, scale=np.nan), "`scale` is nan"),
    (lambda: jppl.Logits(X, vocab_size=2.5), "`vocab_size` is 2.5"),
    (lambda: jppl.token_nll(jppl.Logits(X, vocab_size=8), T), "only 7 columns"),
    (lambda: jppl.token_nll(X, T, ignore_index=0.5), "`ignore_index`"),
    (lambda: jppl.cross_entropy(X, T, label_smoothing=1.5), r"`label_smoothing` .* \[0, 1\]"),
    (lambda: jppl.cross_entropy(X, T, z_loss=-1), "`z_loss`"),
    (lambda: jppl.cross_entropy(X, T, z_loss=jnp.array(0.1)), "`z_loss` .* Python number"),
    (lambda: jppl.cross_entropy(X, T, denominator=-1), "`denominator`"),
    (lambda: jppl.tally(X, T, groups=T), "go together"),
    (lambda: jppl.Tally.empty(0), "`num_groups`"),
    (lambda: jppl.Tally.empty(2).sum(1), "`axis`"),
    (lambda: jax.jit(lambda t: t.psum("data"))(jppl.Tally.empty()), "already summed"),
    (lambda: jppl.Logits(X, temperature=-1), "`temperature` is -1"),
    (lambda: jppl.Head(H, W, temperature=np.inf), "`temperature` is inf"),
    (lambda: call_token_stats(NLL), r"Call it: `NLL\(\)`"),
    (lambda: call_token_stats((Entropy(), "nll")), "`stats` has 'nll'.*jppl.stats"),
    (lambda: call_token_stats(()), r"`stats` has \(\)"),
    (lambda: call_token_stats(NLL(), None), "`targets` is None, but `NLL` needs them"),
    (lambda: jppl.cross_entropy(X, None), "`targets` is None"),
    (lambda: call_token_stats(TopK(8)), "`k` is 8, but the vocabulary has 7"),
    (lambda: TopK(0), "`k` is 0"),
    (lambda: KL(X, temperature=0), "`temperature` is 0"),
    (lambda: JSD(X, beta=1), "`beta` is 1.*reverse=True"),
    (lambda: JSD(X, beta=1.5), "`beta` is 1.5"),
    (lambda: Custom(X), "`fn` is a ndarray"),
    (lambda: call_token_loss(None), "`fn` is a NoneType"),
    (lambda: call_token_loss(jnp.add, args=T), "`args` has type ndarray; expected a tuple"),
    (lambda: jppl.Layout(vocab=1), "count the axis from the end"),
]


@pytest.mark.parametrize(("call", "message"), ASSERTIONS)
def test_shapes_and_dtypes(call, message):
    with pytest.raises(AssertionError, match=rf"\[Chex\].*{message}"):
        call()


@pytest.mark.parametrize(("call", "message"), VALUE_ERRORS)
def test_options(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_tally_is_not_repeated_like_a_tuple():
    for product in (lambda t: t * 2, lambda t: 2 * t):
        with pytest.raises(TypeError, match="cannot be scaled"):
            product(jppl.Tally.empty())


def test_a_stray_positional_argument_is_rejected():
    with pytest.raises(TypeError):
        jppl.cross_entropy(X, T, None, T)
    with pytest.raises(TypeError):
        jppl.token_entropy(X, T, T)


def test_the_hint_for_soft_labels_leads_to_their_loss():
    labels, logits = np.array([[0.25, 0.75]]), np.zeros((1, 2))
    with pytest.raises(
        AssertionError, match=r"soft labels.*token_kl\(jppl.Probs\(targets\), logits"
    ):
        jppl.cross_entropy(logits, labels)
    expected = (labels * np.log(2 * labels)).sum()
    assert jppl.token_kl(jppl.Probs(labels), logits)[0] == pytest.approx(expected, rel=2e-6)


def test_the_hint_for_an_int8_kernel_keeps_its_scales():
    hidden, kernel = np.ones((1, 1)), np.array([[100, 100]], np.int8)
    with pytest.raises(AssertionError, match=r"`kernel` has dtype int8.*`kernel_scale`"):
        jppl.token_nll(jppl.Head(hidden, kernel), [0])
    nll = jppl.token_nll(jppl.Head(hidden, kernel, kernel_scale=[0.01, 0.02]), [0])
    assert nll[0] == pytest.approx(np.log1p(np.e))
