"""Two real processes, joined by `jax.distributed` on loopback."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_allclose

import host
import jppl
import jppl.models
from support import ROOT
from tiny_models import PASSAGE
from toy import PARAMS, apply


def run_two_processes(command):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def run(process):
        env = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
        env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        args = [sys.executable, *command(address, str(process))]
        done = subprocess.run(args, cwd=ROOT, env=env, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


@pytest.fixture(scope="module")
def results():
    outputs = run_two_processes(lambda address, process: ["tests/host.py", address, process])
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def test_tallies_add_up_across_processes(results):
    stream = (host.make_long_tally(0) + host.make_long_tally(1)).summary()
    assert stream["tokens"] == 2004 * (2**22 + 1) > 2**32
    whole = host.head_tally(*host.head_inputs()).summary()
    for actual in results:
        assert actual["stream"]["tokens"] == stream["tokens"]
        assert actual["stream"] == pytest.approx(stream, rel=1e-12, nan_ok=True)
        assert actual["global"] == pytest.approx(whole, rel=2e-5, nan_ok=True)


def compute_totals(documents):
    return jppl.evaluate(apply, PARAMS, documents, **host.OPTIONS).by_document["total_nll"]


@pytest.mark.parametrize(
    "case", ["unequal", "one empty", "packed", "weights reordered", "mesh reordered"]
)
def test_each_process_gets_the_report_of_all(results, case):
    expected = compute_totals(
        host.SHARES[1] if case == "one empty" else host.SHARES[0] + host.SHARES[1]
    )
    for actual in results:
        assert isinstance(actual[case], dict), actual[case]
        assert_allclose(
            jppl.Report.from_dict(actual[case]).by_document["total_nll"], expected, 1e-5
        )


def test_each_process_scores_its_own_documents(results):
    for actual, share in zip(results, host.SHARES, strict=True):
        assert_allclose(actual["scored"], compute_totals(share * 3), rtol=1e-5)


def test_each_process_gets_the_divergence_of_all(results):
    documents = host.SHARES[0] + host.SHARES[1]
    expected = jppl.divergence((apply, PARAMS), (apply, host.HALVED), documents, **host.OPTIONS)
    for actual in results:
        assert str(jppl.Divergence.from_dict(actual["divergence"])) == str(expected)


@pytest.mark.parametrize(
    ("case", "process", "message"),
    [
        ("failing", 1, "token 1 of document 2, is outside"),
        ("bad option", 0, "`stride` is 0"),
        ("interrupted", 1, "KeyboardInterrupt"),
        ("unreadable", 0, "OSError"),
        ("broken model", 0, "ZeroDivisionError"),
        ("NaN", 1, "token 1 of document 1, the logits hold NaN"),
    ],
)
def test_whatever_one_process_raises_all_raise(results, case, process, message):
    assert all(message in actual[case] for actual in results)
    assert f"Process {process} failed" in results[1 - process][case]


def test_a_process_that_stops_reading_scores_leaves_none_waiting(results):
    assert "Process 0 failed: GeneratorExit" in results[1]["abandoned"]


def test_processes_must_have_the_same_options_and_their_own_documents(results):
    for actual in results:
        assert "options differ" in actual["other options"]
        assert "would count documents twice" in actual["the same"]
        assert "begin with the same documents" in actual["the same, and long"]


@pytest.mark.long
def test_the_example_gives_one_answer_on_one_process_and_two(tiny_gpt2, tmp_path):
    texts = PASSAGE, PASSAGE[:112], PASSAGE[113:]
    for name, text in zip("abc", texts, strict=True):
        (tmp_path / name).write_text(text)
    script = ["examples/sharded_eval.py", *sorted(tmp_path.iterdir()), f"--model={tiny_gpt2}"]
    two = run_two_processes(
        lambda address, i: [*script, "--coordinator", address, "--processes=2", "--id", i]
    )
    model = jppl.models.load(tiny_gpt2)
    documents = [jppl.Document(model.encode(text), text) for text in texts]
    options = {"window": model.window, "bos_id": model.bos_id, "check_causal": False}
    report = jppl.evaluate(model.apply, model.params, documents, **options)
    assert "2 device(s) on 2 host(s)\n" in two[0]
    row = next(line.split() for line in two[0].splitlines() if line.startswith("all"))
    assert int(row[1]) == report.tokens and float(row[2]) == pytest.approx(report.perplexity, 1e-5)


@pytest.mark.lm_eval
def test_lm_eval_scores_each_request_on_one_process(results):
    pytest.importorskip("lm_eval")
    expected, row_count = host.run_lm_eval(None)
    assert sum(each["lm-eval"][1] for each in results) == row_count == 20
    for actual in results:
        assert_allclose(actual["lm-eval"][0], expected, 1e-5)
        assert_allclose(actual["lm-eval, one request"][0], expected[:1], 1e-5)
        assert "requests differ" in actual["lm-eval, other requests"]
