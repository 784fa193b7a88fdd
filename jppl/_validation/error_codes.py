"""The causes that make a scored token's result NaN."""

import enum
from typing import Any

PROBS_TOLERANCE = 0.02


class ErrorCode(enum.IntEnum):
    """These are stored in `Tally.fault`, so a value never changes its meaning."""

    NONE = 0
    MASK = 1
    TARGET = 2
    GROUP = 3
    PROBS = 4
    LOGITS = 5
    NLL = 6
    BYTES = 7
    SCALE = 8
    IDS = 9


ERROR_MESSAGES = {
    ErrorCode.MASK: (
        "the mask is neither 0 nor 1 (for segment ids, pass `segment_ids != 0`; "
        "fractions are `weights` for `cross_entropy`)"
    ),
    ErrorCode.TARGET: "the target is outside the vocabulary (mask padding, or set `ignore_index`)",
    ErrorCode.GROUP: "the group id is outside [0, num_groups)",
    ErrorCode.PROBS: (
        f"the probabilities are negative, NaN or do not sum to 1 within {PROBS_TOLERANCE} "
        "(if they are logits or log-probabilities, pass them as logits)"
    ),
    ErrorCode.LOGITS: "the logits hold NaN or +inf, or are all -inf",
    ErrorCode.NLL: "the NLL is NaN or negative (negate log-probabilities)",
    ErrorCode.BYTES: "the target's entry in token_bytes is negative",
    ErrorCode.SCALE: "the scale or the temperature is not a positive, finite number",
    ErrorCode.IDS: "an entry of `ids` or `candidates` is outside the vocabulary (pad with -1)",
}


def sums_to_one(total: Any) -> Any:
    # The margin accepts 0.98 and 1.02 themselves, however they were rounded.
    return abs(total - 1) <= PROBS_TOLERANCE + 1e-6
