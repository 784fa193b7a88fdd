"""Times jppl beside its peers and the hardware's limit.

A row gives each contender's median time, jppl's speed-up over it, and its temporary memory. "plain"
is `hidden @ kernel` in its own dtype, then optax on the float32 cast.
"""

import argparse
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

# Leave a GPU's memory for PyTorch, and for the other workers.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
sys.path.append(str(Path(__file__).parent.parent / "examples"))

import jax

from benchmarks import (
    compilation,
    corpus,
    gpu,
    headline,
    measure,
    report,
    sweep,
    train_step,
    tuning,
    workers,
)
from benchmarks.cases import Case
from benchmarks.timing import Result

CASE_SUITES: dict[str, Callable[..., Iterator[Case]]] = {
    "logits": headline.logits,
    "head": headline.head,
    "statistics": headline.statistics,
    "post-training": headline.post_training,
    "memory": headline.memory,
    "gpu": gpu.list_cases,
    "tuning": tuning.list_cases,
    "functions": sweep.functions,
    "features": sweep.features,
    "random": sweep.random_shapes,
    "batches": sweep.batches,
    "calls": sweep.calls,
}
# These time themselves, so they have no other checkout.
OTHER_SUITES: dict[str, Callable[[str], Iterator[Result]]] = {
    "compile": compilation.measure_compilation,
    "train": train_step.train_step,
    "overheads": sweep.overheads,
    "evaluate": corpus.overhead,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, suites = parser.add_argument, [*CASE_SUITES, *OTHER_SUITES]
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(suites)}; default: logits, head")
    add("--match", type=re.compile, default="", metavar="REGEX", help="only cases with such a name")
    add("--list", action="store_true", help="print the cases' names, and run nothing")
    add("--small", action="store_true", help="tiny inputs, to check that everything runs")
    add("--rounds", type=int, default=5, help="samples of each contender; default: 5")
    add("--seed", type=int, default=0, help="for the suite `random`")
    add("--no-peers", action="store_true", help="race only the plain formula")
    add("--against", type=Path, metavar="DIRECTORY", help="race another checkout of jppl too")
    add("--wide-vectors", action="store_true", help="race jppl with 512-bit vectors too, on a CPU")
    add("--processes", type=int, default=1, help="compile in this many; default: 1")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(suites):
        parser.error(f"no such suite: {', '.join(unknown)}")
    args.suites = args.suites or ["logits", "head"]
    return args


def run_suites(args: argparse.Namespace, size: str) -> Iterator[Result | str]:
    suites = CASE_SUITES | {"random": functools.partial(sweep.random_shapes, seed=args.seed)}
    cases = [case for name in args.suites if name in suites for case in suites[name](size)]
    cases = [case for case in cases if args.match.search(str(case))]
    if args.list:
        yield from (Result(str(case), {}, {}) for case in cases)
        return
    settings = measure.Settings(args.rounds, args.wide_vectors, not args.no_peers, args.against)
    yield from workers.measure_cases(cases, settings, args.processes)
    for name in args.suites:
        yield from OTHER_SUITES[name](size) if name in OTHER_SUITES else ()


def main() -> None:
    args = parse_arguments()
    is_cpu = jax.default_backend() == "cpu"
    device = f"{os.cpu_count()} CPU cores" if is_cpu else jax.devices()[0].device_kind
    print(f"{device}, jax {jax.__version__}")
    outcomes = []
    for outcome in run_suites(args, "small" if args.small else "cpu" if is_cpu else "accelerator"):
        print(outcome if isinstance(outcome, str) else report.format_row(outcome), flush=True)
        outcomes.append(outcome)
    if not outcomes:
        raise SystemExit(f"No case's name matches `{args.match.pattern}`. `--list` prints them.")
    results = [outcome for outcome in outcomes if isinstance(outcome, Result)]
    print(*report.list_gaps(results), sep="\n")
    if failure_count := len(outcomes) - sum(not result.mismatches for result in results):
        raise SystemExit(f"{failure_count} cases failed.")


if __name__ == "__main__":
    main()
