"""`ScoredDocument`: one document's per-token results."""

import dataclasses
import math
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jppl._reports import metrics, storage
from jppl._reports.documents import Document, Group, Ids, Label, Record, check_document
from jppl._reports.protocol import AnyProtocol

_FORMAT_VERSION = 1


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class ScoredDocument:
    """One document's results. Entry `i` of each array is about `tokens[i]`.

    Attributes:
        id: The `Document`'s. If it has none, `score` gives its index.
        token_nll: In nats; 0 where not scored.
        scored: False for context, and for a first token with no BOS.
        total_nll: The sum of `token_nll`, in float64.
        is_greedy: Whether every scored token was the model's argmax; None from `from_token_nll`.
        stats: The structure of `score`'s `stats`, with an array for each statistic.
        protocol: That of `score`; None from `from_token_nll`.
    """

    id: Label
    tokens: np.ndarray
    token_nll: np.ndarray
    scored: np.ndarray
    total_nll: float
    is_greedy: bool | None
    stats: Any
    protocol: AnyProtocol
    _record: Record

    @classmethod
    def from_token_nll(
        cls, document: Document | Ids, token_nll: ArrayLike, scored: Ids | None = None
    ) -> Self:
        """Wrap NLLs that were computed elsewhere, for `Report.from_documents`.

        Args:
            token_nll: In nats. Entry `i` is about the document's token `i`, not the next one.
            scored: Which entries count; the others may hold anything. It serves as the
                document's `target_mask`, so `num_bytes` and `num_words` are those of that part.

        >>> jppl.ScoredDocument.from_token_nll(jppl.Document([7, 8], id="a"), [1.0, 3.0])
        ScoredDocument(id='a', 2 of 2 tokens scored, total_nll=4)
        """
        document = document if isinstance(document, Document) else Document(document)
        name = "" if document.id is None else f" of document {document.id!r}"
        values = np.ma.filled(np.ma.asarray(token_nll, np.float64), np.nan)
        shape = np.shape(document.tokens)
        for key, array in (("token_nll", values), ("scored", scored)):
            if array is not None and np.shape(array) != shape:
                raise ValueError(f"`{key}`{name} has shape {np.shape(array)}; expected {shape}.")
        if document.target_mask is not None:
            if scored is not None and not np.array_equal(scored, document.target_mask):
                raise ValueError(f"`scored`{name} differs from its `target_mask`; pass only one.")
        elif scored is not None and not (np.asarray(scored) == 1).all():
            document = dataclasses.replace(document, target_mask=scored)
        id, tokens, mask, record = check_document(document, None, has_bos=True)
        if len(tokens) < len(values):  # A masked array, whose padding was removed.
            values = values[~np.ma.getmaskarray(document.tokens)]
        mask = np.ones(len(tokens), bool) if mask is None else mask.copy()
        values = np.where(mask, values, 0)
        for index in np.flatnonzero(~(values >= storage.MIN_NLL)):
            raise ValueError(
                f"`token_nll[{index}]`{name} is {values[index]}; expected an NLL of at least 0. "
                "Negate log-probabilities, and exclude padding with `scored`."
            )
        return cls(id, tokens.copy(), values, mask, float(values.sum()), None, None, None, record)

    @property
    def group(self) -> Group:
        return self._record.group

    @property
    def mean_nll(self) -> float:
        """NaN if nothing is scored."""
        return self.total_nll / self._record.tokens if self._record.tokens else math.nan

    @property
    def perplexity(self) -> float:
        return float(metrics.exp(self.mean_nll))

    @property
    def bits_per_byte(self) -> float | None:
        """None where a report would withhold it."""
        record = self._record
        is_known = record.bytes > 0 and record.tokens and not record.skipped
        return self.total_nll / record.bytes / math.log(2) if is_known else None

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: the metrics, and under "state" the per-token values for `from_dict`."""
        stats, structure = jax.tree.flatten(self.stats)
        names = "id", "group", "total_nll", "perplexity", "bits_per_byte", "is_greedy", "protocol"
        data = {"format_version": _FORMAT_VERSION, "tokens": self._record.tokens}
        state = {
            "record": self._record._asdict(),
            "token_ids": self.tokens,
            "token_nll": np.where(self.scored, self.token_nll, np.nan),
            "stat_structure": jax.tree.unflatten(structure, range(len(stats))),
            "stats": [{"dtype": str(x.dtype), "shape": x.shape, "values": x} for x in stats],
        }
        return storage.to_json(
            data | {name: getattr(self, name) for name in names} | {"state": state}
        )

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """The document that `to_dict` saved."""
        with storage.reading(data, "ScoredDocument", _FORMAT_VERSION):
            state, protocol = data["state"], storage.read_protocol(data["protocol"])
            record, tokens = (
                storage.read_record(state["record"]),
                storage.read_integers(state, "token_ids"),
            )
            scored = np.not_equal(np.array(state["token_nll"], object), np.array(None))
            nll = np.where(scored, np.array(state["token_nll"], np.float64), 0)
            storage.require(nll >= storage.MIN_NLL, "`token_nll` has a negative or NaN entry")
            storage.require(
                scored.shape == tokens.shape and scored.sum() == record.tokens,
                "its token counts do not agree with each other",
            )
            arrays = [np.array(x["values"], x["dtype"]).reshape(x["shape"]) for x in state["stats"]]
            stats = jax.tree.map(arrays.__getitem__, storage.to_tuples(state["stat_structure"]))
            total, is_greedy = float(nll.sum()), data["is_greedy"]
            return cls(data["id"], tokens, nll, scored, total, is_greedy, stats, protocol, record)

    def __repr__(self) -> str:
        return (
            f"ScoredDocument(id={self.id!r}, {self._record.tokens:,} of {len(self.tokens):,} "
            f"tokens scored, total_nll={self.total_nll:.6g})"
        )
