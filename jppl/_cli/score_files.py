"""Writes, resumes and reads the JSON lines of `jppl score`."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import fsspec.utils
import jax
import numpy as np

from jppl import Document, Report, ScoredDocument
from jppl._cli.inputs import read_json_lines
from jppl._reports.documents import check_document
from jppl._reports.protocol import Protocol


def make_header(name: str, model: Any) -> dict[str, str]:
    """The keys that start each line. The hash covers the weights, their dtype and the config."""
    digest = hashlib.sha256(repr(model.apply.args).encode())
    for array in jax.tree.leaves(model.params):
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return {"model_hash": digest.hexdigest()[:16], "model": name}


def format_line(header: dict[str, str], document: ScoredDocument) -> str:
    return json.dumps(header | document.to_dict(), separators=(",", ":")) + "\n"


@contextlib.contextmanager
def lock_output(path: Path, resume: bool, overwrite: bool) -> Iterator[None]:
    if resume and overwrite:
        raise ValueError("--resume and --overwrite exclude each other")
    if fsspec.utils.infer_compression(path.name) or (path.exists() and not path.is_file()):
        raise ValueError(f"--output is {path}; expected an uncompressed file, such as scores.jsonl")
    lock_path = path.resolve().with_name(f".{path.resolve().name}.lock")
    try:
        lock = filelock.FileLock(lock_path).acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(f"{path}: another process is writing it") from None
    with lock:
        try:
            if path.exists() and path.stat().st_size and not (resume or overwrite):
                raise ValueError(f"{path}: the file exists; pass --resume or --overwrite")
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows cannot delete a file that is open.
                lock_path.unlink()


def skip_scored(
    path: Path, header: dict[str, str], protocol: Protocol, documents: Iterator[Document]
) -> int:
    """Consume the documents that `path` holds, remove any partial last line, and return the count.

    The file must hold the first of `documents`, in order. If it does not, it is left unchanged.
    """
    prefix = f'{{"model_hash":"{header["model_hash"]}",'.encode()
    size = count = 0
    with path.open("rb") as file:
        for line in file:
            location, is_complete = f"{path}:{count + 1}", line.endswith(b"\n")
            if not (line.startswith(prefix) or (prefix.startswith(line) and not is_complete)):
                raise ValueError(
                    f"{location}: was not written by `jppl score` with this --model and --dtype"
                )
            if not is_complete:
                break
            saved, document = _parse_document(location, line), next(documents, None)
            if saved.protocol != protocol:
                raise ValueError(f"{location}: has protocol ({saved.protocol}), not ({protocol})")
            if document is None:
                raise ValueError(f"{location}: has {saved.id!r}, after the end of the inputs")
            if check_document(document, count, protocol.bos_id is not None)[-1] != saved._record:
                raise ValueError(
                    f"{location}: has {saved.id!r}, which differs from the input {document.id!r} "
                    "in its id, text, tokens or group"
                )
            size, count = size + len(line), count + 1
    os.truncate(path, size)
    return count


def read_report(paths: list[Path]) -> Report:
    """The sum of files from `jppl score` or `jppl evaluate --json`."""
    model_hashes = set()

    def iter_documents(rows: Iterator[tuple[str, Any]]) -> Iterator[ScoredDocument]:
        seen = set()
        for location, row in rows:
            document = _parse_document(location, row)
            model_hashes.add(row.get("model_hash"))
            if len(model_hashes) > 1:
                raise ValueError(
                    f"{location}: has another model's scores; to compare, use --compare"
                )
            if (key := (document._record.id, document._record.tokens_crc32)) in seen:
                raise ValueError(f"{location}: has {document.id!r} for a second time")
            if key[0] is not None:
                seen.add(key)
            yield document

    reports = []
    for path in paths:
        rows = read_json_lines(path)
        first = next(rows)
        rows = itertools.chain([first], rows)
        if "num_documents" in first[1]:
            reports += [Report.from_dict(row) for _, row in rows]
        else:
            reports.append(Report.from_documents(iter_documents(rows)))
    return sum(reports[1:], reports[0])


def _parse_document(location: str, line: bytes | dict[str, Any]) -> ScoredDocument:
    try:
        return ScoredDocument.from_dict(json.loads(line) if isinstance(line, bytes) else line)
    except ValueError as error:
        reason = str(error).split(". ")[0]  # The rest is advice for callers of `from_dict`.
        raise ValueError(f"{location}: is not a line from `jppl score`: {reason}") from None
