"""`Document`, its validation, and the record that a report keeps of it."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

Label = str | int | None
Group = Label | tuple[Label, ...]
Ids = np.ndarray | Array | Sequence[int]

UNKNOWN = -1
_INT32 = np.dtype("<i4")
_BLOCK_SIZE = 2**16  # A long document is read in blocks, to avoid a copy of it.


@dataclasses.dataclass(frozen=True, eq=False)
class Document:
    """One document's tokens, with what the per-byte, per-word and per-group metrics need.

    Args:
        tokens: 1-D integer ids, with no BOS. A memmap is read a window at a time, and the masked
            ends of a NumPy masked array are removed as padding.
        text: The text that they encode. It gives the two counts below, and lets `compare` match
            documents across tokenizers.
        group: A string or an integer, such as the domain; or a tuple of them, to belong to each.
        num_bytes: By default the text's length in UTF-8.
        num_words: By default `len(text.split())`.
        id: A string or an integer that is returned with the results. By default, the index.
        target_mask: One boolean for each token: True to score it, False for context only. With
            it, `num_bytes` and `num_words` are those of the scored part, and have no default.
    """

    tokens: Ids
    text: str | None = dataclasses.field(default=None, repr=False)
    group: Group = None
    num_bytes: int | None = None
    num_words: int | None = None
    _: dataclasses.KW_ONLY
    id: Label = None
    target_mask: Ids | None = dataclasses.field(default=None, repr=False)


class Record(NamedTuple):
    """A row of a report's table. The field names are stored keys, and a count may be `UNKNOWN`."""

    id: Label
    group: Group
    tokens: int  # The number scored.
    bytes: int
    words: int
    text_crc32: int
    tokens_crc32: int
    skipped: int  # 1 if the first token is a target, but has no BOS to be predicted from.


# The given id or else the index, the tokens, the target mask and the record. One is made for every
# document, and a plain tuple is the fastest to create.
CheckedDocument = tuple[Label, np.ndarray, np.ndarray | None, Record]


def check_document(document: Document | Ids, index: int | None, has_bos: bool) -> CheckedDocument:
    """The arrays of the result may be the caller's buffers."""
    id = group = mask = None
    text = UNKNOWN, UNKNOWN, UNKNOWN
    try:
        if isinstance(document, Document):
            id = check_label("id", document.id)
            group, text = check_group(document.group), _measure_text(document)
            mask, document = document.target_mask, document.tokens
        tokens, mask = _check_arrays(document, mask)
    except ValueError as error:
        name = index if id is None else id
        subject = "The document" if name is None else f"Document {name!r}"
        raise ValueError(f"{subject} {error}") from None
    count, checksum = len(tokens), _update_checksum(tokens if has_bos else tokens[1:], 0)
    skipped = 1 if not has_bos and count and (mask is None or mask[0]) else 0
    if mask is not None and (count := int(np.count_nonzero(mask))) < len(mask):
        checksum = _update_checksum(mask, checksum)
    record = Record._make((id, group, count - skipped, *text, checksum, skipped))
    return index if id is None else id, tokens, mask, record


def check_group(group: object) -> Group:
    if not isinstance(group, tuple | list):
        return check_label("group", group)
    return tuple(dict.fromkeys(check_label("group", label) for label in group)) or None


def list_groups(group: Group) -> tuple[Label, ...]:
    return group if isinstance(group, tuple) else (group,)


def check_label(name: str, value: object) -> Label:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str):
        _encode_utf8(name, value)
    elif not isinstance(value, int | None):
        raise ValueError(f"has `{name}` {value!r}; expected a str or an int.")
    return value


def _check_arrays(ids: Ids, target_mask: Ids | None) -> tuple[np.ndarray, np.ndarray | None]:
    tokens, unpadded = np.asarray(ids), None
    if tokens.ndim != 1 or (tokens.dtype.kind not in "iu" and tokens.size):
        if tokens.dtype.kind in "SU":
            raise ValueError("is text; expected its token ids.")
        raise ValueError(
            f"has shape {tokens.shape} and dtype {tokens.dtype}; expected a 1-D array of integer "
            "ids. For a single document, pass `[tokens]`."
        )
    if ids is not tokens and isinstance(ids, np.ma.MaskedArray):
        unpadded, *others = np.ma.flatnotmasked_contiguous(ids) or [slice(0)]
        if others:
            raise ValueError("has masked ids between unmasked ones; for those, use `target_mask`.")
    if target_mask is None:
        return tokens[unpadded] if unpadded else tokens, None
    mask = np.ma.filled(target_mask, 0)
    if mask.shape != tokens.shape:
        raise ValueError(f"has a `target_mask` of shape {mask.shape}; expected {tokens.shape}.")
    if mask.dtype != bool and not np.isin(mask, (0, 1)).all():
        raise ValueError("has a `target_mask` that is not 0 or 1; try `labels != -100`.")
    return tokens[unpadded or slice(None)], mask[unpadded or slice(None)].astype(bool, copy=False)


def _measure_text(document: Document) -> tuple[int, int, int]:
    """The scored byte and word counts, and the text's checksum."""
    text = document.text
    byte_count = word_count = checksum = UNKNOWN
    if isinstance(text, str):
        byte_count = word_count = checksum = 0
        for start in range(0, len(text), _BLOCK_SIZE):
            block = text[start : start + _BLOCK_SIZE]
            data = _encode_utf8("text", block)
            splits_word = start > 0 and not (text[start - 1].isspace() or block[0].isspace())
            byte_count += len(data)
            word_count += len(block.split()) - splits_word
            checksum = zlib.crc32(data, checksum)
    elif text is not None:
        raise ValueError(f"has `text` of type {type(text).__name__}; expected str.")
    if document.target_mask is not None:
        byte_count = word_count = UNKNOWN
    if document.num_bytes is not None:
        byte_count = _check_count("num_bytes", document.num_bytes)
    if document.num_words is not None:
        word_count = _check_count("num_words", document.num_words)
    return byte_count, word_count, checksum


def _check_count(name: str, value: object) -> int:
    if not (isinstance(value, int | np.integer) and 0 <= value < 2**53):
        raise ValueError(f"has `{name}` {value!r}; expected an int of at least 0.")
    return int(value)


def _encode_utf8(name: str, text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"has the lone surrogate {text[error.start]!a} in `{name}`.") from None


def _update_checksum(values: np.ndarray, checksum: int) -> int:
    if len(values) <= _BLOCK_SIZE:
        return zlib.crc32(values.astype(_INT32).data, checksum)
    for start in range(0, len(values), _BLOCK_SIZE):
        checksum = _update_checksum(values[start : start + _BLOCK_SIZE], checksum)
    return checksum
