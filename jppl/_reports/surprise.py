"""A text as HTML, shaded by how much each token surprised the model."""

import codecs
import html
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jppl._reports.scored import ScoredDocument

Decode = Callable[[list[int]], str]

_MAX_MERGED_TOKENS = 16  # Beyond this, a replacement character is assumed to be in the text.
_UNSCORED_STYLE = "color:#888"


class _Html(str):
    """Shows as HTML in a notebook."""

    def _repr_html_(self) -> str:
        return str(self)


def surprise_html(
    pieces: Sequence[str] | Sequence[bytes] | Decode,
    nll: ScoredDocument | ArrayLike,
    *,
    darkest: float = 12.0,
) -> str:
    """HTML of a text, each token shaded by its NLL, under a legend. Hovering shows the number.

    Tokens that share a character are shown as one, with the sum of their NLLs.

    Args:
        pieces: Each token's text or UTF-8 bytes; a token whose text is empty joins the one before.
            With a `ScoredDocument`, it may be the tokenizer's `decode` instead. The text is
            escaped, and the result is ASCII.
        nll: A result of `jppl.score`. Or, for each piece, the surprise at that piece and not at
            the next, in nats, with NaN where it is not scored.
        darkest: The NLL at which the shade is full. It is fixed, so that two pictures compare.
    """
    if not 0 < darkest < math.inf:
        raise ValueError(f"`darkest` is {darkest!r}; expected a positive number of nats.")
    if isinstance(nll, ScoredDocument):
        values = np.where(nll.scored, nll.token_nll.astype(np.float64), np.nan)
        units = (
            _merge_decoded(pieces, nll.tokens.tolist())
            if callable(pieces)
            else _merge_pieces(pieces)
        )
    elif callable(pieces):
        raise ValueError("With a `decode` function, `nll` must be a result of `jppl.score`.")
    else:
        values, units = np.ma.filled(np.ma.asarray(nll, np.float64), np.nan), _merge_pieces(pieces)
        if values.ndim == 1 and values.any() and values[-1] == 0:
            raise ValueError(
                "`nll` ends in 0, as it does when it follows `next_token_targets` and each entry "
                "is about the next token. Pass `np.roll(np.where(mask, nll, np.nan), 1)`, or a "
                "result of `jppl.score`."
            )
    if not callable(pieces) and values.shape != (len(pieces),):
        raise ValueError(f"`nll` has shape {values.shape}; expected ({len(pieces)},), as `pieces`.")
    spans, start = [], 0
    for text, stop in units:
        run, start = values[start:stop], stop
        spans.append(
            _format_span(text, math.nan if np.isnan(run).all() else np.nansum(run), darkest)
        )
    scale = [_format_span(f" {x:g} ", x, darkest) for x in np.linspace(0, darkest, 5)]
    legend = (
        f"NLL in nats:{''.join(scale)} or more. {_format_span('Not scored.', math.nan, darkest)}"
    )
    page = (
        f'<div style="white-space:pre-wrap;font:12px/3 sans-serif">{legend}</div>'
        f'<div style="white-space:pre-wrap;font:15px/1.7 monospace">{"".join(spans)}</div>'
    )
    return _Html(page.encode("ascii", "xmlcharrefreplace").decode())


def _format_span(text: str, nats: float, darkest: float) -> str:
    background = f"background:rgba(240,90,20,{0.85 * min(max(nats / darkest, 0), 1):.2f})"
    style, title = (
        (_UNSCORED_STYLE, "not scored") if math.isnan(nats) else (background, f"{nats:.2f} nats")
    )
    return f'<span style="{style}" title="{title}">{html.escape(text)}</span>'


def _merge_pieces(pieces: Sequence[str] | Sequence[bytes]) -> Iterator[tuple[str, int]]:
    """Runs of whole characters, each with the number of tokens up to its end."""
    decoder, text = codecs.getincrementaldecoder("utf-8")("replace"), ""
    for stop, piece in enumerate(pieces, 1):
        is_last = stop == len(pieces)
        text += decoder.decode(piece, is_last) if isinstance(piece, bytes) else str(piece)
        if is_last or (text and not decoder.getstate()[0] and pieces[stop]):
            yield text, stop
            text = ""


def _merge_decoded(decode: Decode, tokens: list[int]) -> Iterator[tuple[str, int]]:
    """The same from a tokenizer, which decodes an incomplete character as U+FFFD."""
    context = start = 0
    for stop in range(1, len(tokens) + 1):
        # Some tokenizers drop the space that begins a text, so each run follows the one before.
        text = decode(tokens[context:stop])[len(decode(tokens[context:start])) :]
        is_incomplete = text.endswith("\N{REPLACEMENT CHARACTER}")
        if not is_incomplete or stop - start == _MAX_MERGED_TOKENS or stop == len(tokens):
            yield text, stop
            context, start = start, stop
