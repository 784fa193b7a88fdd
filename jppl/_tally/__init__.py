"""Sums of scored tokens that add up exactly."""

from jppl._tally.batch import check_groups, sum_batch
from jppl._tally.summation import compute_mean
from jppl._tally.tally import Tally

__all__ = ["Tally", "check_groups", "compute_mean", "sum_batch"]
