"""`jppl.lm_eval.LM` against lm-eval's Hugging Face back end, through `simple_evaluate`."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import jppl
import jppl.models
import toy
from support import load_pretrained
from tiny_models import PASSAGE

pytestmark = pytest.mark.lm_eval
lm_eval = pytest.importorskip("lm_eval")
pytest.importorskip("jppl.lm_eval")

WINDOW = 32
SENTENCES = [sentence.strip() + "." for sentence in PASSAGE.split(".")[:-1]]
CONTEXTS = ["", "It is", "A trailing space ", "Déjà vu, in a café", *SENTENCES, PASSAGE[:-8]]
TASKS = {
    "endings": (
        {
            "output_type": "multiple_choice",
            "doc_to_text": "{{context}}",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
        },
        [{"context": x, "choices": ["the next token", "a", "b", "is low."]} for x in CONTEXTS],
    ),
    "letters": (
        {
            "output_type": "multiple_choice",
            "doc_to_text": "{{context}}",
            "doc_to_choice": ["A", "B", "e", "1"],
            "doc_to_target": 1,
            "target_delimiter": "",
        },
        [{"context": f"{x} ("} for x in CONTEXTS],
    ),
    "last_word": (
        {"output_type": "loglikelihood", "doc_to_text": "{{start}}", "doc_to_target": " {{word}}"},
        [
            dict(zip(["start", "word"], text.rsplit(" ", 1), strict=True))
            for text in [*SENTENCES, "The United States of America", "in New York"]
        ],
    ),
    "rolling": (
        {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
        [{"text": text} for text in [f" {PASSAGE}", "One", *SENTENCES]],
    ),
}


@pytest.fixture(scope="module")
def run():
    import datasets
    from lm_eval.tasks import TaskManager

    def run(model, names):
        tasks = [
            {
                "task": name,
                "custom_dataset": lambda rows=rows, **_: {"test": datasets.Dataset.from_list(rows)},
                "test_split": "test",
                **config,
            }
            for name, (config, rows) in TASKS.items()
            if name in names
        ]
        manager = TaskManager(include_defaults=False)
        return lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0)

    return run


def get_responses(results, task):
    return np.array([each[0] for sample in results["samples"][task] for each in sample["resps"]])


def get_metrics(results, task):
    actual = {name: x for name, x in results["results"][task].items() if isinstance(x, float)}
    assert actual
    return actual


def make_lm(name, encode=None, **options):
    model = jppl.models.load(name)
    options = {"window": WINDOW, "bos_id": model.bos_id} | options
    return jppl.lm_eval.LM(model.apply, model.params, encode or model.encode, **options)


def make_requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, each, i) for i, each in enumerate(arguments)]


def check_against_hugging_face(run, name, packings, tasks=tuple(TASKS)):
    from lm_eval.models.huggingface import HFLM

    reference = HFLM(name, device="cpu", dtype="float64", max_length=WINDOW)
    expected = run(reference, tasks)
    for pack in packings:
        actual = run(
            make_lm(name, reference.tokenizer.encode, pack=pack, check_causal=False), tasks
        )
        for task in tasks:
            # The second column, if there is one, is `is_greedy`.
            assert_allclose(
                get_responses(actual, task), get_responses(expected, task), rtol=0, atol=1e-3
            )
            assert get_metrics(actual, task) == pytest.approx(get_metrics(expected, task), rel=1e-3)
    return expected


@pytest.mark.long
def test_a_tiny_llama_gives_the_same_metrics(run, tiny_llama):
    check_against_hugging_face(run, tiny_llama, [False, True])


@pytest.mark.long
@pytest.mark.optimised
def test_distilgpt2_gives_the_same_metrics_and_the_manuals_recipe_too(run):
    model = load_pretrained()
    expected = check_against_hugging_face(
        run, model.tokenizer.name_or_path, [True], ["last_word", "rolling"]
    )
    assert set(get_responses(expected, "last_word")[:, 1]) == {False, True}
    documents = [
        jppl.Document(model.encode(text), text, num_words=len(re.split(r"\s+", text)))
        for text in (row["text"] for row in TASKS["rolling"][1])
    ]
    options = {"window": WINDOW, "bos_id": model.bos_id, "repeat_bos": False, "check_causal": False}
    report = jppl.evaluate(model.apply, model.params, documents, **options)
    for name in ("word_perplexity", "byte_perplexity", "bits_per_byte"):
        reference = expected["results"]["rolling"][f"{name},none"]
        assert getattr(report, name) == pytest.approx(reference, rel=1e-4)


def test_one_token_choices_share_a_row_and_get_their_own_answers(tiny_gpt2):
    model, rows = jppl.models.load(tiny_gpt2), []

    def apply(params, tokens):
        jax.debug.callback(rows.append, tokens)
        return model.apply(params, tokens)

    options = {"window": WINDOW, "bos_id": model.bos_id, "batch_size": 1, "check_causal": False}
    lm = jppl.lm_eval.LM(apply, model.params, lambda text: list(map(ord, text)), **options)
    logits = model.apply(model.params, np.array([[97, 98, 99]])).logits()[0, -1]
    ids = [int(logits.argmax()), *np.argsort(logits)[:69].tolist()]
    actual = np.array(lm.loglikelihood(make_requests(*(("abc", chr(i)) for i in ids))))
    assert_allclose(actual[:, 0], log_softmax(np.array(logits, float))[ids], atol=1e-4)
    assert actual[:, 1].tolist() == [True] + [False] * 69
    assert len(rows) == 1 + 70 - 64


def test_requests_that_are_empty_or_whitespace(tiny_gpt2):
    model = make_lm(tiny_gpt2)
    assert model.loglikelihood([]) == model.loglikelihood_rolling([]) == []
    empty, whole = model.loglikelihood_rolling(make_requests(("",), (" a",)))
    [(after_a_space, _)] = model.loglikelihood(make_requests((" ", "a")))
    assert empty == 0 and after_a_space == pytest.approx(whole)


def test_what_it_cannot_do_is_rejected(tiny_gpt2):
    model = make_lm(tiny_gpt2)
    with pytest.raises(NotImplementedError, match="does not generate"):
        model.generate_until(make_requests(("a", {})))
    for continuation in ("", "b" * (WINDOW + 1)):
        with pytest.raises(ValueError, match=f"adds {len(continuation)} tokens"):
            model.loglikelihood(make_requests(("a", continuation)))
    with pytest.raises(ValueError, match="`encode` returned"):
        make_lm(tiny_gpt2, str.split).loglikelihood(make_requests(("a", " b")))
    with pytest.raises(ValueError, match="uses the EOS"):
        make_lm(tiny_gpt2, bos_id=None)


def make_toy_lm(encode, apply=toy.apply, **options):
    return jppl.lm_eval.LM(apply, toy.PARAMS, encode, **{"window": 16, "bos_id": 0, **options})


def parse_ids(text):
    return list(map(int, text.split()))


@pytest.mark.parametrize("choice", [99, -1])
def test_a_choice_outside_the_vocabulary_is_rejected(choice):
    for others in ([], [("1 2", " 3"), ("1 2", " 4")]):
        with pytest.raises(ValueError, match=f"Id {choice}, token 2 of document {len(others)}, is"):
            make_toy_lm(parse_ids).loglikelihood(make_requests(*others, ("1 2", f" {choice}")))


@pytest.mark.parametrize("suffix", [[], [9]])
def test_special_tokens_are_added_as_by_hflm(suffix):
    lm = make_toy_lm(lambda text: [0, *parse_ids(text), *suffix])
    assert lm.tok_encode("5 0") == lm.tok_encode("5 0", True) == [0, 5, 0, *suffix]
    assert lm.tok_encode("0 5") == lm.tok_encode("0 5", False) == [0, 5]
    assert lm.tok_encode("5 9", add_special_tokens=False) == [5, 9]
    results = lm.loglikelihood(make_requests(("0 5", " 6 7"), ("", "5 6 7"), ("", "0 5 6 7")))
    nll = toy.compute_token_nll([5, 6, 7], 16, 15, 0, True)[0]
    assert_allclose([-total for total, _ in results], [nll[1:].sum(), nll.sum(), nll.sum()], 1e-5)


def test_packed_rows_are_as_wide_as_the_window():
    spy, shapes = toy.record_shapes(toy.apply)
    lm = make_toy_lm(parse_ids, spy, window=512, pack=True, batch_size=2)
    lm.loglikelihood(make_requests(("1 2", " 3")))
    jax.effects_barrier()
    assert set(shapes) == {(2, 512)}
    with pytest.raises(ValueError, match="`window` is None"):
        make_toy_lm(parse_ids, window=None)
