"""Detects reports that scored the same documents, as opposed to sharing a few by chance."""

import itertools

import numpy as np

# A single shared document, or a run of them, is evidence of overlap only from these sizes up.
_MIN_TOKENS = 32
_MIN_RUN_LENGTH = 20

Content = tuple[int, int]  # A document's scored token count and token checksum.


class OverlapIndex:
    """An append-only index of documents. A query takes time linear in the other table alone."""

    def __init__(self, table: dict[str, np.ndarray]) -> None:
        self.contents: list[Content] = []
        self.ids: list[object] = []
        self.indices: dict[Content, list[int]] = {}
        self.named: set[tuple[object, Content]] = set()
        self.token_count = 0
        self.extend(table)

    def extend(self, table: dict[str, np.ndarray]) -> None:
        columns = (table[name].tolist() for name in ("id", "tokens", "tokens_crc32"))
        for id, token_count, checksum in zip(*columns, strict=True):
            if token_count:
                content = token_count, checksum
                self.indices.setdefault(content, []).append(len(self.ids))
                self.contents.append(content)
                self.ids.append(id)
                self.token_count += token_count
                if id is not None:
                    self.named.add((id, content))

    def check_disjoint(self, table: dict[str, np.ndarray]) -> None:
        if reason := _find_overlap(self, OverlapIndex(table)):
            raise ValueError(
                f"The reports overlap, so their sum would count documents twice: {reason}. Give "
                "each run, or each process, its own documents. If these are true duplicates in "
                "the corpus, give each `Document` its own `id`, in both reports."
            )


def _find_overlap(a: OverlapIndex, b: OverlapIndex) -> str | None:
    if shared := a.named & b.named:
        return f"both have the document with id {min(repr(id) for id, _ in shared)}"
    # Ids distinguish two documents with equal contents only if both documents have one.
    is_comparable = len(a.named) + len(b.named) <= len(a.ids) == len(b.ids) > 0
    if is_comparable and sorted(a.contents) == sorted(b.contents):
        return "they are of the same documents"
    # Boilerplate also repeats within a report, so only contents unique in each are evidence.
    matches = sorted(
        (in_a[0], in_a[0] - in_b[0], content[0])
        for content, in_b in b.indices.items()
        if len(in_b) == len(in_a := a.indices.get(content, [])) == 1
        and None in (a.ids[in_a[0]], b.ids[in_b[0]])
    )
    if not matches:
        return None
    _, offsets, lengths = zip(*matches, strict=True)
    evidence = f"{len(matches):,} document(s) of one are in the other"
    if _is_significant(lengths) and 2 * sum(lengths) > min(a.token_count, b.token_count):
        return evidence
    if max(len(list(run)) for _, run in itertools.groupby(offsets)) >= _MIN_RUN_LENGTH:
        return f"{evidence}, in the same order"
    for offset in {offsets[0], offsets[-1]}:
        start, stop = max(offset, 0), min(len(a.ids), len(b.ids) + offset)
        is_aligned = a.contents[start:stop] == b.contents[start - offset : stop - offset]
        if is_aligned and _is_significant(tuple(n for i, _, n in matches if start <= i < stop)):
            return f"{evidence}, where one ends and the other begins"
    return None


def _is_significant(lengths: tuple[int, ...]) -> bool:
    return len(lengths) > 1 or sum(lengths) >= _MIN_TOKENS
