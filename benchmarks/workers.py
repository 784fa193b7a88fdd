"""Compiles cases in parallel processes, and times them one process at a time.

On a GPU, tracing and compiling take far longer than timing does.
"""

import multiprocessing
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection

from benchmarks.cases import Case
from benchmarks.measure import Settings, prepare_case
from benchmarks.timing import Result


def measure_cases(
    cases: list[Case], settings: Settings, process_count: int
) -> Iterator[Result | str]:
    """Each case's result, or the text of its failure."""
    if process_count == 1:
        for case in cases:
            yield _run_case(case, _catch_failure(case, partial(prepare_case, case, settings)))
        return
    context, workers = multiprocessing.get_context("spawn"), []
    for index in range(min(process_count, len(cases))):
        connection, child_connection = context.Pipe()
        arguments = cases[index::process_count], settings, child_connection
        process = context.Process(target=_run_worker, args=arguments, daemon=True)
        process.start()
        workers.append((process, connection))
        child_connection.close()
    counts = [connection.recv() for _, connection in workers]  # Every worker has compiled.
    for (process, connection), count in zip(workers, counts, strict=True):
        connection.send("start")
        yield from (connection.recv() for _ in range(count))
        process.kill()  # This frees its device memory.
        process.join()


def _run_worker(cases: list[Case], settings: Settings, connection: Connection) -> None:
    runs = [_catch_failure(case, partial(prepare_case, case, settings)) for case in cases]
    connection.send(len(runs))
    connection.recv()
    for case, run in zip(cases, runs, strict=True):
        connection.send(_run_case(case, run))


def _run_case(case: Case, run: Callable[[], Result] | str) -> Result | str:
    return run if isinstance(run, str) else _catch_failure(case, run)


def _catch_failure[T](case: Case, fn: Callable[[], T]) -> T | str:
    """A long run continues past a failure, and reports it at the end."""
    try:
        return fn()
    except Exception:
        return f"FAILED: {case}\n{traceback.format_exc(limit=-2)[-600:]}"
