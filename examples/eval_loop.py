"""A jitted eval loop with a Tally: a model's perplexity on a text cut into disjoint chunks.

No BOS is added, so each chunk's first token is not scored. `jppl evaluate` scores every token.
"""

import argparse
import functools
import unicodedata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

import jppl
import jppl.models

PASSAGE = Path(__file__).with_name("passage.txt")


@functools.partial(jax.jit, static_argnums=0)
def eval_step(
    apply: Any, params: Any, total: jppl.Tally, tokens: jax.Array, is_token: jax.Array
) -> jppl.Tally:
    targets, mask = jppl.next_token_targets(tokens, is_token)
    return total + jppl.tally(apply(params, tokens), targets, mask)


def run_eval_loop(
    model: jppl.models.Model, tokens: np.ndarray, length: int, batch_size: int = 4
) -> jppl.Tally:
    # The last batch is padded to the others' shape, so the step compiles once.
    length = min(length, len(tokens))
    batch_size = min(batch_size, -(-len(tokens) // length))
    padding = (0, -len(tokens) % (batch_size * length))
    batches, is_token = (
        np.pad(x, padding).reshape(-1, batch_size, length)
        for x in (tokens, np.ones(len(tokens), bool))
    )
    total = jppl.Tally.empty()
    for batch in zip(tqdm(batches, unit="batch", disable=None), is_token, strict=True):
        # Waiting for the step before keeps the device busy and the bar accurate.
        total, previous = eval_step(model.apply, model.params, total, *batch), total
        jax.block_until_ready(previous)
    return total


def join_wikitext_rows(text: str) -> str:
    """The text as Hugging Face's recipe has it: its data set's rows, joined by two newlines."""
    return "\n\n".join(line if line.strip() else "" for line in text.splitlines(keepends=True))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=PASSAGE, help="a UTF-8 text")
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a hub name or a directory"
    )
    parser.add_argument("--wikitext-rows", action="store_true", help=join_wikitext_rows.__doc__)
    args = parser.parse_args(argv)

    text = unicodedata.normalize("NFC", args.file.read_text("utf-8-sig"))
    model = jppl.models.load(args.model)
    tokens = model.encode(join_wikitext_rows(text) if args.wikitext_rows else text)
    if len(tokens) < 2:
        raise ValueError(f"{args.file}: it takes two tokens to score one")
    summary = run_eval_loop(model, tokens, model.window).summary()
    print(f"perplexity {summary['perplexity']:.4f} over {summary['tokens']:,} tokens")


if __name__ == "__main__":
    main()
