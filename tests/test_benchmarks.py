"""The benchmarks run, and their contenders agree."""

import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.long
def test_the_benchmarks_run_and_their_contenders_agree():
    arguments = (
        "gpu",
        "--small",
        "--rounds=1",
        "--processes=2",
        "--match=GRPO|candidates|^logits.*785.*train",
    )
    command = sys.executable, "-m", "benchmarks", "--no-peers", *arguments
    printed = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert sum(line.startswith("|") and "| plain" in line for line in printed.splitlines()) == 3
