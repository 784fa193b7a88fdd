"""The statistics of `token_stats` and `token_loss`. Any set of them shares one pass."""

from jppl._stats.correct import Correct
from jppl._stats.custom import Custom
from jppl._stats.entropy import Entropy
from jppl._stats.jsd import JSD
from jppl._stats.kl import KL
from jppl._stats.log_probs import LogProbs
from jppl._stats.log_sum_exp import LogSumExp
from jppl._stats.max_logit import MaxLogit
from jppl._stats.nll import NLL
from jppl._stats.statistic import Statistic
from jppl._stats.top_k import TopK

__all__ = [
    "JSD",
    "KL",
    "NLL",
    "Correct",
    "Custom",
    "Entropy",
    "LogProbs",
    "LogSumExp",
    "MaxLogit",
    "Statistic",
    "TopK",
]
