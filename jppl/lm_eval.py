"""A JAX model for EleutherAI's lm-evaluation-harness. Requires the `lm-eval` extra."""

import collections
import functools
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM

from jppl import Document, score
from jppl._evaluation.hosts import Hosts
from jppl._validation import check_integer
from jppl.stats import LogProbs, TopK

__all__ = ["LM"]

_Ids = tuple[int, ...]
_Pair = tuple[_Ids, _Ids]  # A context and its continuation.
_Result = tuple[float, bool]  # The continuation's log-likelihood, and whether it is the argmax.

_MAX_CHOICES = 64


class LM(TemplateLM):
    """Pass one as the `model` of `lm_eval.simple_evaluate`. It scores, and does not generate.

    Args:
        apply, params: The model, as for `jppl.evaluate`.
        encode: Maps a text to its ids, such as transformers' `tokenizer.encode`. The special
            tokens that it adds, if any, are those of `encode("")`.
        window: The model's context length. A longer context is truncated on the left.
        bos_id: Replaces an empty context, and precedes the text of a perplexity request.
        batch_size, pack, widths, progress, check_causal: As for `jppl.evaluate`.
        mesh: If it spans processes, all pass the same requests, and each scores a share of them.
    """

    def __init__(
        self,
        apply: Callable[..., Any],
        params: object,
        encode: Callable[[str], Sequence[int] | np.ndarray | Array],
        *,
        window: int,
        bos_id: int,
        batch_size: int = 8,
        pack: bool = False,
        widths: Iterable[int] | None = None,
        mesh: Mesh | None = None,
        progress: bool | None = None,
        check_causal: bool = True,
    ) -> None:
        super().__init__()
        if bos_id is None:
            raise ValueError("`bos_id` is None; for a model with no BOS, lm-eval uses the EOS id.")
        self.max_length = check_integer("window", window, at_least=1)
        self._bos_id, self._encode = check_integer("bos_id", bos_id, at_least=0), encode
        self._hosts = Hosts(mesh)
        self._score = functools.partial(
            score,
            apply,
            params,
            window=window,
            bos_id=None,  # lm-eval inserts the BOS, so the ids are read as they are.
            batch_size=batch_size,
            pack=pack,
            widths=tuple(widths) if isinstance(widths, Iterable) else widths,
            mesh=mesh,
            progress=progress,
            check_causal=check_causal,
        )

    @property
    def eot_token_id(self) -> int:
        return self._bos_id

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        """As in lm-eval, by default no special token is added to text that starts with the BOS."""
        array = np.asarray(self._encode(string))
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise ValueError(
                f"`encode` returned shape {array.shape} and dtype {array.dtype}; expected a list "
                "of ids. With `tokenizers`, pass `lambda text: tokenizer.encode(text).ids`."
            )
        ids = array.tolist()
        if add_special_tokens or (add_special_tokens is None and self._bos_id not in ids):
            return ids
        bare = _strip_affixes(ids, np.asarray(self._encode("")).tolist())
        return bare if add_special_tokens is False or bare[:1] == [self._bos_id] else ids

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        """Each whole text's log-likelihood, in windows that score every token once."""
        pairs = [((self._bos_id,), tuple(self.tok_encode(each.args[0]))) for each in requests]
        totals = [total for total, _ in self._score_on_all_hosts(pairs)]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args[:1], total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> NoReturn:
        raise NotImplementedError(
            "jppl.lm_eval.LM does not generate text. It runs the tasks whose `output_type` is "
            "multiple_choice, loglikelihood or loglikelihood_rolling."
        )

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[_Result]:
        pairs = []
        for (_context, text), context, continuation in requests:
            if not 0 < len(continuation) <= self.max_length:
                raise ValueError(
                    f"The continuation {text[:40]!r} adds {len(continuation):,} tokens to its "
                    f"context; expected from 1 to `window`, {self.max_length:,}."
                )
            context = context[len(continuation) - self.max_length - 1 :] or [self._bos_id]
            pairs.append((tuple(context), tuple(continuation)))
        results = self._score_on_all_hosts(pairs)
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", request[0], result)
        return results

    def _score_on_all_hosts(self, pairs: Sequence[_Pair]) -> list[_Result]:
        is_shared = self._hosts.is_distributed
        if is_shared and len(set(self._hosts.all_gather(zlib.crc32(repr(pairs).encode())))) > 1:
            raise ValueError("The processes' requests differ; each must run the same tasks.")
        choices = _find_shared_choices(pairs)
        # One row serves every request with its context and one of the choices. The largest choice
        # is the first row's target, so that `score` validates it as it does any other token.
        largest = max(choices, default=None)
        rows = collections.defaultdict(list)
        for index in sorted(range(len(pairs)), key=lambda index: pairs[index][1] != largest):
            context, continuation = pairs[index]
            rows[context, None if continuation in choices else continuation].append(index)
        share = slice(jax.process_index(), None, jax.process_count()) if is_shared else slice(None)
        local_rows = list(rows.values())[share]
        documents = [_make_document(*pairs[indices[0]], indices[0]) for indices in local_rows]
        stats = (LogProbs(jnp.ravel(np.array(list(choices)))), TopK(1)) if choices else None

        results = []
        for indices, scored in zip(local_rows, self._score(documents, stats=stats), strict=True):
            for index in indices:
                total, is_greedy = -scored.total_nll, scored.is_greedy
                if (continuation := pairs[index][1]) in choices:
                    log_probs, (argmax, _) = scored.stats
                    total = log_probs.item(-1, choices[continuation])
                    is_greedy = argmax.item(-1) == continuation[0]
                results.append((index, total, is_greedy))
        gathered = sorted(each for host in self._hosts.all_gather(results) for each in host)
        return [(total, is_greedy) for _, total, is_greedy in gathered]


def _strip_affixes(ids: list[int], added: list[int]) -> list[int]:
    """Remove `added`, of which a first part is a prefix of `ids` and the rest is a suffix."""
    for start in range(len(added), -1, -1):
        stop = len(ids) - len(added) + start
        if ids[:start] + ids[stop:] == added:
            return ids[start:stop]
    return ids


def _find_shared_choices(pairs: Sequence[_Pair]) -> dict[_Ids, int]:
    """Index the most frequent one-token continuations, such as " A", of contexts with several."""
    singles = [(context, ids) for context, ids in pairs if len(ids) == 1 and ids[0] >= 0]
    context_counts = collections.Counter(context for context, _ in singles)
    counts = collections.Counter(ids for context, ids in singles if context_counts[context] > 1)
    return {choice: i for i, (choice, _) in enumerate(counts.most_common(_MAX_CHOICES))}


def _make_document(context: _Ids, continuation: _Ids, request_index: int) -> Document:
    tokens = np.array(context + continuation)
    return Document(tokens, id=request_index, target_mask=np.arange(len(tokens)) >= len(context))
