"""Reads a corpus, and checks its leading documents for a doubled BOS and for padding."""

import collections
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from jppl._reports.documents import CheckedDocument, Document, Ids, Label, check_document

Corpus = Iterable[Document | Ids]

_SAMPLE_DOCUMENTS, _SAMPLE_TOKENS = 32, 2**18  # The read-ahead stops at either limit.
_MIN_PADDING_LENGTH = 4


def read_corpus(corpus: Corpus, bos_id: int | None, copy: bool) -> Iterator[CheckedDocument]:
    """Without `copy`, a document's arrays may be buffers that the caller reuses for the next."""
    has_bos = itertools.repeat(bos_id is not None)
    documents = map(check_document, corpus, itertools.count(), has_bos)
    sample, token_count = [], 0
    for document in itertools.islice(documents, _SAMPLE_DOCUMENTS):
        token_count += len(document[1])
        sample.append(_copy_arrays(document) if copy or token_count <= _SAMPLE_TOKENS else document)
        if token_count > _SAMPLE_TOKENS:
            break
    _check_bos(sample, bos_id)
    _check_padding(sample)
    return itertools.chain(sample, map(_copy_arrays, documents) if copy else documents)


def _copy_arrays(document: CheckedDocument) -> CheckedDocument:
    id, tokens, mask, record = document
    return id, tokens.copy(), None if mask is None else mask.copy(), record


def _check_bos(sample: list[CheckedDocument], bos_id: int | None) -> None:
    starts = [(id, tokens.item(0), mask) for id, tokens, mask, _ in sample if len(tokens)]
    if starts and all(first == bos_id for _, first, _ in starts):
        id, _, mask = starts[0]
        fix = "" if mask is None else " and `target_mask[1:]`"
        raise ValueError(
            f"Document {id!r} already starts with the BOS, id {bos_id}, as do all of the "
            f"first {len(starts)}, so it would be doubled. Pass `tokens[1:]`{fix}, and the model "
            "reads the same ids; or pass `bos_id=None`, to read each document as it is."
        )


def _check_padding(sample: list[CheckedDocument]) -> None:
    """Reject the rows of a padded batch: equal lengths, and one id that fills most rows' ends."""
    unmasked = [(id, tokens) for id, tokens, mask, _ in sample if mask is None]
    rows = list(itertools.takewhile(lambda row: len(row[1]) == len(unmasked[0][1]), unmasked))
    distinct_rows: dict[int, dict[bytes, Label]] = collections.defaultdict(dict)  # By padding id.
    for id, tokens in rows if len(rows) > 1 else ():
        for ids in (tokens, tokens[::-1]):
            count = np.count_nonzero(ids == ids[:1])
            if _MIN_PADDING_LENGTH <= count < len(ids) and (ids[:count] == ids[0]).all():
                distinct_rows[ids.item(0)][tokens.tobytes()] = id
    for padding_id, padded in distinct_rows.items():
        if len(padded) > max(1, len(rows) / 2):
            raise ValueError(
                f"Document {next(iter(padded.values()))!r} and later ones look padded to "
                f"{len(rows[0][1]):,} tokens with id {padding_id}, which would be scored as "
                "text. Remove the padding. If it is text, pass a `target_mask` of ones."
            )
