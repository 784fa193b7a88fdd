"""Reads text files, JSON lines, directories and standard input, compressed or not."""

import contextlib
import io
import json
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import fsspec.compression
import fsspec.utils

from jppl._reports.documents import Group, check_group

STANDARD_INPUT = Path("-")
# Any other role is rejected, since it may be the assistant under another name.
_ROLES = "system", "developer", "user", "assistant", "tool", "function", "ipython"
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}


class Item(NamedTuple):
    id: str  # The file, and for JSON lines the line number.
    content: Any  # A text, or a chat's messages.
    group: Group


class Inputs:
    """The documents of some paths, read lazily.

    Regular files are also read once up front, so that a bad one fails before any scoring.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        field: str | None = None,
        is_chat: bool = False,
        group_field: str | None = None,
    ) -> None:
        self.is_json = is_chat or field is not None or group_field is not None
        self.field = field or ("messages" if is_chat else "text")
        self.is_chat, self.group_field = is_chat, group_field
        self.files: dict[Path, tuple[Path, Group]] = {}  # By resolved path.
        for source in paths:
            for path in _list_files(source) if source.is_dir() else [source]:
                if path.resolve() in self.files:
                    raise ValueError(f"{path}: the file is given twice")
                self.files[path.resolve()] = path, str(source) if len(paths) > 1 else None
        regular = [x for x in self.files.values() if not _is_stream(x[0])]
        count = sum(1 for path, group in regular for _ in self._read_file(path, group))
        self.count = count if len(regular) == len(self.files) else None

    def __iter__(self) -> Iterator[Item]:
        for path, group in self.files.values():
            yield from self._read_file(path, group)

    def _read_file(self, path: Path, group: Group) -> Iterator[Item]:
        uncompressed = path.with_suffix("") if fsspec.utils.infer_compression(path.name) else path
        if not self.is_json and uncompressed.suffix.lower() not in _JSON_SUFFIXES:
            yield Item(str(path), read_text(path), group)
            return
        for location, row in read_json_lines(path):
            try:
                if self.group_field is not None:
                    group = check_group(_get_field(row, self.group_field, "--group-field"))
                value = _get_field(row, self.field, "--field")
                check = _check_messages if self.is_chat else _check_text
                yield Item(location, check(self.field, value), group)
            except ValueError as error:
                raise ValueError(f"{location}: {error}") from None


def read_text(path: Path) -> str:
    with _open_text(path) as file:
        text = file.read()
    if not text:
        raise ValueError(f"{path}: the file is empty")
    if "\0" in text:
        raise ValueError(f"{path}: has a NUL character, so it is not UTF-8 text")
    first_line = text.lstrip().partition("\n")[0]
    with contextlib.suppress(json.JSONDecodeError):
        if first_line.startswith("{") and {"text", "messages"} & json.loads(first_line).keys():
            raise ValueError(f"{path}: holds JSON lines; pass --field text, or --chat")
    return unicodedata.normalize("NFC", text)


def read_json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's location and object."""
    location = None
    with _open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            is_first, location = location is None, f"{path}:{number}"
            if is_first and line.lstrip().startswith("["):
                raise ValueError(
                    f"{location}: holds a JSON array; expected one object on each line, as "
                    "`jq -c '.[]'` writes"
                )
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                problem = "is cut short, or is not JSON" if line[-1] != "\n" else "is not JSON"
                raise ValueError(
                    f"{location}: {problem} ({getattr(error, 'msg', error)}); expected one object "
                    "on each line"
                ) from None
            if not isinstance(row, dict):
                raise ValueError(f"{location}: is {json.dumps(row):.40}; expected an object")
            yield location, row
    if location is None:
        raise ValueError(f"{path}: the file is empty")


@contextlib.contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    """Reads UTF-8, with universal newlines and no byte-order mark."""
    is_stdin, compression = path == STANDARD_INPUT, fsspec.utils.infer_compression(path.name)
    if compression == "zip":
        raise ValueError(f"{path}: is an archive; extract it, and pass the directory")
    try:
        with (
            open(sys.stdin.fileno() if is_stdin else path, "rb", closefd=not is_stdin) as raw,
            io.TextIOWrapper(
                fsspec.compression.compr[compression](raw, mode="r"), "utf-8-sig"
            ) as file,
        ):
            yield file
    except UnicodeDecodeError:
        fix = "decompress it, or convert it" if is_stdin else "save it as UTF-8"
        raise ValueError(f"{path}: is not UTF-8 text; {fix}") from None
    except ValueError:
        raise
    except Exception as error:  # Each decompressor has its own exception types.
        raise OSError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _is_stream(path: Path) -> bool:
    return path == STANDARD_INPUT or (path.exists() and not path.is_file())


def _list_files(directory: Path) -> list[Path]:
    """Every file at any depth, except hidden and empty ones."""
    files = [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file() and path.stat().st_size
        if not any(part.startswith(".") for part in path.relative_to(directory).parts)
    ]
    if not files:
        raise ValueError(f"{directory}: the directory holds no text")
    return files


def _get_field(row: dict[str, Any], field: str, option: str) -> Any:
    if field not in row:
        is_chat = option == "--field" and isinstance(row.get("messages"), list)
        fix = "pass --chat" if is_chat else f"give {option} one of {list(row)}"
        raise ValueError(f"has no key {field!r}; {fix}")
    return row[field]


def _check_text(name: str, text: Any) -> str:
    """The text, normalised as that of a file is."""
    if not isinstance(text, str):
        raise ValueError(f"{name!r} is {json.dumps(text):.40}; expected a string")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name!r} holds half of a surrogate pair") from None
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def _check_messages(name: str, messages: Any) -> list[dict[str, Any]]:
    is_list = isinstance(messages, list) and len(messages) > 0
    if not (is_list and all(isinstance(x, dict) and "role" in x for x in messages)):
        raise ValueError(
            f"{name!r} is {json.dumps(messages):.40}; expected a list of objects with a 'role' "
            "and a 'content'"
        )
    for message in messages:
        if message["role"] not in _ROLES:
            raise ValueError(
                f"a 'role' is {message['role']!r}; expected 'system', 'user', 'assistant' or 'tool'"
            )
        if message.get("content") is not None or not message.get("tool_calls"):
            message["content"] = _check_text("content", message.get("content"))
    return messages
