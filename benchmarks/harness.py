"""jppl beside lm-eval's Hugging Face back end, on the same requests and in float32.

`jppl.lm_eval.LM` is timed from the requests' text to their results, with the model loaded; its time
includes compilation and the causality checks. The two commands are timed from start to exit.
lm-eval runs at the batch size that is fastest on a sample.
"""

import argparse
import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import jppl.lm_eval
import jppl.models

BATCH_SIZES = (1, 4, 16)
_SAMPLE = 32  # The requests on which each batch size is tried.
_CONTEXT_WORDS, _ENDING_WORDS, _CHOICES = 40, 8, 4

Case = tuple[str, list[tuple[str, ...]]]  # The method, and each request's arguments.


def make_cases(lines: list[str], scale: float) -> dict[str, Case]:
    paragraphs = [line for line in lines if line.strip()]
    long = [words for text in paragraphs if len(words := text.split()) >= 64]
    contexts = [" ".join(words[:_CONTEXT_WORDS]) for words in long]
    endings = [" " + " ".join(words[_CONTEXT_WORDS:][:_ENDING_WORDS]) for words in long]
    return {
        "paragraphs": (
            "loglikelihood_rolling",
            [(x,) for x in paragraphs[: int(400 * scale)]],
        ),
        "multiple choice": (
            "loglikelihood",
            [
                (contexts[i], endings[i + k])
                for i in range(int(100 * scale))
                for k in range(_CHOICES)
            ],
        ),
        "lettered choice": (
            "loglikelihood",
            [
                (f"{x}\nAnswer:", f" {letter}")
                for x in contexts[: int(300 * scale)]
                for letter in "ABCD"
            ],
        ),
    }


def time_requests(model: Any, case: Case) -> tuple[float, np.ndarray]:
    """The seconds taken, and the log-likelihoods."""
    method, arguments = case
    requests = [Instance(method, {}, each, i) for i, each in enumerate(arguments)]
    answer: Callable[..., list[Any]] = getattr(model, method)
    with contextlib.redirect_stderr(io.StringIO()):  # lm-eval draws a bar for each batch.
        start = time.perf_counter()
        answers = answer(requests)
        seconds = time.perf_counter() - start
    return seconds, np.reshape(answers, (len(requests), -1))[:, 0]


def find_batch_size(peer: HFLM, case: Case) -> int:
    def time_sample(batch_size: int, count: int = _SAMPLE) -> float:
        peer.batch_size_per_gpu = batch_size
        return time_requests(peer, (case[0], case[1][:count]))[0]

    time_sample(1, 1)  # PyTorch's first call is slow, and is not counted.
    return min(BATCH_SIZES, key=time_sample)


def time_adapters(lm: jppl.lm_eval.LM, peer: HFLM, case: Case) -> tuple[float, float]:
    jax.clear_caches()
    (seconds, actual), (peer_seconds, expected) = (time_requests(x, case) for x in (lm, peer))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-3)
    return seconds, peer_seconds


def time_commands(model: str, case: Case, batch_size: int) -> tuple[float, float]:
    """`jppl evaluate` with its default options, and `lm_eval` with one local task."""

    def run(*arguments: object) -> tuple[float, str]:
        command, start = [sys.executable, "-m", *map(str, arguments)], time.perf_counter()
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        output = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
        return time.perf_counter() - start, output.decode()

    with tempfile.TemporaryDirectory() as directory:
        rows, task = Path(directory, "rows.jsonl"), Path(directory, "task.yaml")
        rows.write_text("".join(json.dumps({"text": text}) + "\n" for (text,) in case[1]))
        config = {
            "task": "rows",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(rows)}, "cache_dir": directory},
            "test_split": "test",
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "text",
        }
        task.write_text(json.dumps(config))
        seconds, output = run("jppl", "evaluate", rows, "--model", model, "--json")
        peer_seconds, _ = run(
            *("lm_eval", "run", "--model", "hf", "--device", "cpu", "--tasks", task),
            *("--model_args", f"pretrained={model},dtype=float32", "--batch_size", batch_size),
            *("--output_path", directory),
        )
        results = json.loads(next(Path(directory).rglob("results_*.json")).read_text())
    expected = results["results"]["rows"]["bits_per_byte,none"]
    np.testing.assert_allclose(json.loads(output)["bits_per_byte"], expected, rtol=1e-4)
    return seconds, peer_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="wiki.test.raw, of WikiText-2")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    parser.add_argument("--scale", type=float, default=1, help="of the number of requests, up to 4")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()

    model = jppl.models.load(args.model, "float32")
    peer = HFLM(args.model, device="cpu", dtype="float32", max_length=min(model.window, 1024))
    options = {"window": peer.max_length, "bos_id": model.bos_id}
    lm = jppl.lm_eval.LM(
        model.apply, model.params, peer.tokenizer.encode, batch_size=1, pack=True, **options
    )
    cases = make_cases(args.text.read_text("utf-8").splitlines(keepends=True), args.scale)
    method, paragraphs = cases["paragraphs"]
    sentences: list[tuple[str, ...]] = [
        (f"{x} .",) for (text,) in paragraphs for x in text.split(" .") if x.strip()
    ]
    commands = {"command, paragraphs": paragraphs, "command, sentences": sentences}
    for name, case in ({name: (method, x) for name, x in commands.items()} | cases).items():
        if args.only in name:
            peer.batch_size_per_gpu = batch_size = find_batch_size(peer, case)
            times = [
                time_commands(args.model, case, batch_size)
                if name in commands
                else time_adapters(lm, peer, case)
                for _ in range(args.rounds)
            ]
            seconds, peer_seconds = map(statistics.median, zip(*times, strict=True))
            print(
                f"| {name} | {len(case[1]):,} request(s) | jppl {seconds:.1f} s | "
                f"lm-eval {peer_seconds:.1f} s at batch size {batch_size} | "
                f"{peer_seconds / seconds:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
