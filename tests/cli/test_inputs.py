"""The command's readers, on files as people save them."""

import bz2
import gzip
import json
import lzma
import os
import sys
import threading
import unicodedata
from pathlib import Path

import pytest

from jppl._cli.inputs import Inputs

CLEAN = "Le café est fermé.\nDéjà vu,\u2028naïve.\nThe end.\n"
SAVED = {
    "Windows": CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "byte-order mark": "\ufeff" + CLEAN,
}
ROWS = b'{"text": "a", "body": "b"}\n{"text": "c", "body": "d"}\n'


def read_texts(*paths, **options):
    return {item.id: item.content for item in Inputs(list(map(Path, paths)), **options)}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_the_way_a_file_was_saved_does_not_change_its_text(saved):
    Path("a.txt").write_bytes(saved.encode())
    assert read_texts("a.txt") == {"a.txt": CLEAN}


def test_json_lines_hold_a_document_each():
    rows = [{"text": text} for text in (SAVED["decomposed"], "", SAVED["Windows"])]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    Path("a.JSONL").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    assert read_texts("a.JSONL") == {"a.JSONL:1": CLEAN, "a.JSONL:3": "", "a.JSONL:5": CLEAN}


@pytest.mark.parametrize("name", ["rows.json", "rows", "rows.txt"])
def test_a_field_means_json_lines_whatever_the_suffix(name):
    Path(name).write_bytes(ROWS)
    assert list(read_texts(name, field="body").values()) == ["b", "d"]


def test_a_pipe_is_read_once():
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[ROWS], daemon=True).start()
    assert read_texts("pipe", field="text") == {"pipe:1": "a", "pipe:2": "c"}


@pytest.mark.parametrize(("field", "expected"), [(None, '{"k": "é"}\n'), ("k", "é")])
def test_standard_input(field, expected, monkeypatch):
    Path("piped").write_bytes('{"k": "é"}\r\n'.encode())
    with open("piped", encoding="ascii") as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert list(read_texts("-", field=field).values()) == [expected]


@pytest.mark.parametrize(
    ("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", 0)]
)
def test_compressed_files(suffix, module):
    compress = (module or pytest.importorskip("compression.zstd")).compress
    Path(f"a.jsonl.{suffix}").write_bytes(compress(ROWS))
    Path(f"b.txt.{suffix}").write_bytes(compress(SAVED["Windows"].encode()))
    assert list(read_texts(f"a.jsonl.{suffix}", f"b.txt.{suffix}").values()) == ["a", "c", CLEAN]
    Path(f"a.jsonl.{suffix}").write_bytes(compress(ROWS)[:-9])
    with pytest.raises(OSError, match=rf"^a\.jsonl\.{suffix}: .*ended before"):
        read_texts(f"a.jsonl.{suffix}")


def test_a_directory_is_read_in_order_without_its_hidden_files():
    files = {"z[1].txt": "z", "a/b.jsonl": '{"text": "b"}', ".git/x": "x", "a/.y": "y", "empty": ""}
    for name, text in files.items():
        Path(".data", name).parent.mkdir(parents=True, exist_ok=True)
        Path(".data", name).write_text(text)
    assert list(read_texts(".data").items()) == [
        (".data/a/b.jsonl:1", "b"),
        (".data/z[1].txt", "z"),
    ]
    with pytest.raises(ValueError, match="given twice"):
        read_texts(".data", ".data/a/b.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", None, "No such file"),
        ("a.txt", b"", "empty"),
        ("a.txt", "é".encode("cp1252"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "NUL"),
        ("a.txt", ROWS, "holds JSON lines; pass --field"),
        ("a.zip", b"PK", "is an archive"),
        ("a.txt.gz", b"plain", "Not a gzipped file"),
        ("a.json", b'[\n {"text": "a"}\n]', "1: holds a JSON array"),
        ("a.jsonl", b"\n", "empty"),
        ("a.jsonl", ROWS + b"{", "3: is cut short"),
        ("a.jsonl", ROWS + b'["a"]', "3: .*expected an object"),
        ("a.jsonl", ROWS + b'{"body": "a"}', r"3: .*give --field one of \['body'\]"),
        ("a.jsonl", b'{"messages": []}', "1: .*; pass --chat"),
        ("a.jsonl", ROWS + b'{"text": null}', "3: .*is null; expected a string"),
        ("a.jsonl", ROWS + rb'{"text": "\ud83d"}', "3: .*surrogate"),
    ],
)
def test_a_bad_file_gets_one_line_before_the_model_loads(name, content, message, run_command):
    if content is not None:
        Path(name).write_bytes(content)
    with pytest.raises(SystemExit, match=rf"^jppl: {name}:[^\n]*{message}[^\n]*$"):
        run_command("evaluate", name, "--model", ".")
