"""The cases of `make gpu`: the Hopper kernel beside portable XLA, the peers and the limit."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.cases import Case
from benchmarks.problems import Problem

_KERNEL = ("kernel", "limit")
_TORCH = ("torch", "liger", "cce")


def make_problem(
    size: str, tokens: int, hidden_size: int, vocab: int, kind: str = "head"
) -> Problem:
    divisor = 64 if size == "small" else 1
    return Problem(kind, (tokens // divisor,), vocab // divisor, hidden_size=hidden_size // divisor)


def list_cases(size: str) -> Iterator[Case]:
    make_head = partial(make_problem, size)
    llama, qwen = make_head(16384, 4096, 128256), make_head(16384, 1024, 151936, "tied head")
    gemma, gpt2 = make_head(8192, 2304, 256000, "tied head"), make_head(16384, 768, 50257)
    for problem in (llama, qwen, gemma):
        yield Case(problem, "train", _KERNEL + _TORCH)
    others = [gpt2, make_head(4096, 4096, 128256), make_head(1024, 2048, 128256)]
    # The kernel's sizes were not tuned to these.
    others += [make_head(12000, 3584, 152064), make_head(5000, 1536, 100277, "tied head")]
    others += [make_head(32768, 1024, 32000), make_head(256, 2048, 128256)]
    yield from (Case(problem, "train", _KERNEL) for problem in others)
    yield from (Case(problem, "forward", _KERNEL) for problem in (llama, qwen, gemma, *others))
    for problem in (llama, qwen):
        yield Case(replace(problem, share_scored=0.4), "train", ("kernel",))
    yield Case(replace(gemma, options=("softcap",)), "train", _KERNEL)
    for job in ("three statistics", "token_nll gradient", "GRPO"):
        yield Case(qwen, job, _KERNEL)
    yield Case(make_head(4096, 1024, 151936, "tied head"), "TopK", _KERNEL)
    yield from (Case(qwen, job) for job in ("distillation by KL", "NLL of 20 candidates"))
    for kind in ("logits", "cast logits"):
        for problem in (make_head(8192, 0, 128256, kind), make_head(8192, 0, 50257, kind)):
            yield from (Case(problem, job, ("limit",)) for job in ("forward", "train"))
