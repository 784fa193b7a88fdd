"""`jppl score --output FILE --resume`."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from jppl._cli.score_files import lock_output
from support import ROOT
from tiny_models import PASSAGE, copy_model

OUTPUT = Path("scores.jsonl")


def write_rows(count, max_length=120):
    rng = np.random.default_rng(0)
    texts = [PASSAGE[start:][:length] for start, length in rng.integers(1, max_length, (count, 2))]
    rows = ({"text": text, "group": len(text) % 3} for text in texts)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def list_ids():
    return [json.loads(line)["id"] for line in OUTPUT.read_text().splitlines()]


def start_process(*arguments):
    command = [
        sys.executable,
        "-m",
        "jppl",
        "score",
        "rows.jsonl",
        f"--output={OUTPUT}",
        *arguments,
    ]
    variables = {"PYTHONPATH": str(ROOT), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    return subprocess.Popen(command, env=os.environ | variables)


@pytest.fixture
def run_score(tiny_gpt2, run_command):
    write_rows(3, 6)
    return lambda *options: run_command(
        "score", "rows.jsonl", f"--output={OUTPUT}", f"--model={tiny_gpt2}", *options
    )


def test_a_file_cut_at_any_byte_is_completed(run_score):
    run_score("--resume")
    complete = OUTPUT.read_bytes()
    first_end = complete.index(b"\n") + 1
    for size in (5, first_end - 1, first_end, first_end + 99, len(complete)):
        OUTPUT.write_bytes(complete[:size])
        run_score("--resume")
        assert list_ids() == [f"rows.jsonl:{i}" for i in (1, 2, 3)]
        assert OUTPUT.read_bytes().startswith(complete[: complete.rfind(b"\n", 0, size) + 1])


def test_scored_documents_are_not_scored_again(run_score):
    run_score()
    marked = OUTPUT.read_text().replace('"is_greedy":false', '"is_greedy":true')
    OUTPUT.write_text(marked)
    with open("rows.jsonl", "a") as file:
        file.write('{"text": "One more."}\n')
    run_score("--resume")
    assert OUTPUT.read_text().startswith(marked) and len(list_ids()) == 4


def test_the_file_of_another_run_is_rejected_and_kept(run_score, tiny_gpt2, tmp_path):
    def assert_rejected(message, *options):
        content = OUTPUT.read_bytes()
        with pytest.raises(SystemExit, match=message):
            run_score(*options)
        assert OUTPUT.read_bytes() == content

    run_score()
    OUTPUT.write_bytes(OUTPUT.read_bytes()[:-9])
    assert_rejected("pass --resume or --overwrite")
    assert_rejected("exclude each other", "--resume", "--overwrite")
    assert_rejected("--window is 999", "--overwrite", "--window=999")
    assert_rejected(r"has protocol \(window 64", "--resume", "--window=32")
    assert_rejected("differs from the input", "--resume", "--group-field=group")
    other = copy_model(tiny_gpt2, tmp_path / "other", n_head=4)
    retrained = copy_model(tiny_gpt2, tmp_path / "retrained") / "model.safetensors"
    retrained.write_bytes(retrained.read_bytes()[:-4] + bytes(4))
    for option in (f"--model={other}", f"--model={retrained.parent}", "--dtype=bfloat16"):
        assert_rejected("with this --model and --dtype", "--resume", option)
    with lock_output(OUTPUT, resume=True, overwrite=False):
        assert_rejected("another process is writing it", "--resume")
    write_rows(1, 6)
    assert_rejected("after the end of the inputs", "--resume")
    write_rows(3, 50)
    assert_rejected("differs from the input", "--resume")
    OUTPUT.write_text("My notes, with no final newline")
    assert_rejected("was not written by `jppl score`", "--resume")
    run_score("--overwrite")
    assert len(list_ids()) == 3 and not list(Path().glob(".*"))


@pytest.mark.long
def test_a_run_that_is_killed_three_times_gives_the_report_of_one_run(tiny_llama, run_command):
    write_rows(2000)
    options = f"--model={tiny_llama}", "--window=64", "--group-field=group"
    OUTPUT.touch()
    for _ in range(3):
        size = OUTPUT.stat().st_size
        with start_process("--resume", *options) as process:
            while OUTPUT.stat().st_size < size + 100_000 and process.poll() is None:
                time.sleep(0.002)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        os.truncate(OUTPUT, OUTPUT.stat().st_size - 40)  # As if killed inside a write.
    run_command("score", "rows.jsonl", f"--output={OUTPUT}", "--resume", *options)
    assert list_ids() == [f"rows.jsonl:{i + 1}" for i in range(2000)]
    actual = json.loads(run_command("report", OUTPUT, "--json"))
    expected = json.loads(run_command("evaluate", "rows.jsonl", "--json", *options))
    for key in ("tokens", "perplexity", "bits_per_byte", "word_perplexity", "interval_95"):
        assert actual[key] == pytest.approx(expected[key], rel=1e-6)
    for key in ("documents", "groups", "position_tokens"):
        assert actual["state"][key] == expected["state"][key]
