"""The large jobs: stored logits, the fused head, several statistics, and post-training."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.cases import Case
from benchmarks.problems import Problem

# The first shape of each size gets every job and every peer.
LOGITS = {
    "small": [((8, 8), 4099)],
    "cpu": [((8, 256), 50257), ((3, 431), 100277), ((8, 125), 262144)],
    "accelerator": [((8, 1024), 128256), ((3, 431), 100277)],
}
HEADS = {
    "small": [(512, 64, 4099, "bfloat16")],
    "cpu": [
        (2048, 768, 50257, "bfloat16"),
        (4096, 512, 50304, "bfloat16"),
        (1500, 576, 49152, "bfloat16"),
        (2048, 768, 50257, "float32"),
        (1024, 2048, 32000, "bfloat16"),
    ],
    "accelerator": [
        (16384, 4096, 128256, "bfloat16"),
        (16384, 768, 50257, "bfloat16"),
        (8192, 2304, 256000, "bfloat16"),
        (12000, 3584, 152064, "bfloat16"),
        (32768, 1024, 32000, "bfloat16"),
    ],
}
POST_TRAINING = {
    "small": Problem("head", (8, 64), 4099, hidden_size=64, scattered=False),
    "cpu": Problem("head", (8, 256), 50257, hidden_size=768, scattered=False),
    "accelerator": Problem("head", (8, 2048), 151936, hidden_size=2048, scattered=False),
}


def _head(tokens: int, hidden_size: int, vocab: int, dtype: str) -> Problem:
    return Problem("head", (tokens,), vocab, dtype, hidden_size)


def logits(size: str) -> Iterator[Case]:
    for index, (tokens, vocab) in enumerate(LOGITS[size]):
        peers = ("limit",) if index else ("torch", "limit")
        for dtype in ("bfloat16", "float32"):
            problem = Problem("logits", tokens, vocab, dtype, scattered=False)
            yield from (Case(problem, job, peers) for job in ("forward", "train"))
            yield Case(problem, "token_nll mean")
            if index == 0:
                yield Case(replace(problem, share_scored=0.5), "forward", ("torch",))
                yield Case(problem, "forward", vmapped=True)
        if index == 0:
            cast = Problem("cast logits", tokens, vocab)
            yield from (Case(cast, job) for job in ("forward", "train"))


def head(size: str) -> Iterator[Case]:
    for index, shape in enumerate(HEADS[size]):
        untied = _head(*shape)
        every_job = index == 0 or size == "accelerator"
        torch, tokamax = ("torch",) * (index == 0), ("tokamax",) * every_job
        for job in ("forward", "train"):
            yield Case(untied, job, ("float32", *torch, *tokamax, "limit"))
        yield Case(untied, "frozen kernel", ("float32", *torch, "limit"))
        if every_job:
            yield Case(replace(untied, share_scored=0.4), "train")
            yield Case(
                replace(untied, options=("softcap", "bias")), "train with smoothing and z-loss"
            )
            yield from (
                Case(replace(untied, kind="tied head"), job) for job in ("forward", "train")
            )


def statistics(size: str) -> Iterator[Case]:
    """NLL, entropy, accuracy and log-sum-exp in one pass."""
    tokens, vocab = LOGITS[size][0]
    for problem in (_head(*HEADS[size][0]), Problem("logits", tokens, vocab)):
        yield Case(problem, "four statistics", ("NLL alone",))


def post_training(size: str) -> Iterator[Case]:
    for job in ("GRPO", "distillation by KL"):
        for share in (1, 0.5):
            problem = replace(POST_TRAINING[size], share_scored=share)
            yield Case(problem, job, ("chunked", "torch"))
    yield Case(POST_TRAINING[size], "token_nll gradient")
    problem = _head(800, 256, 60013, "bfloat16") if size == "cpu" else POST_TRAINING[size]
    yield from (Case(problem, job) for job in ("train", "NLL of 20 candidates"))


def memory(size: str) -> Iterator[Case]:
    """The temporary memory and compile time of jobs that are too large to run on a CPU."""
    problem = POST_TRAINING["small" if size == "small" else "accelerator"]
    jobs = ["train", "TopK", "GRPO", "GRPO with a frozen kernel"]
    jobs += [f"distillation by {method}" for method in ("top k", "KL", "JSD")]
    yield from (Case(problem, job, timed=False) for job in jobs)
    if size != "small":
        yield Case(_head(131072, 4096, 262144, "bfloat16"), "train", timed=False)
