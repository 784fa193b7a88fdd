"""The predictions: descriptions of a model's logits, which a back end evaluates in tiles."""

from jppl._predictions.head import Head
from jppl._predictions.logits import Logits, LogitsLike, Probs, convert_prediction
from jppl._predictions.prediction import AxisNames, Layout, Prediction, get_accumulation_dtype
from jppl._predictions.transform import LogitTransform, broadcast_rows

__all__ = [
    "AxisNames",
    "Head",
    "Layout",
    "LogitTransform",
    "Logits",
    "LogitsLike",
    "Prediction",
    "Probs",
    "broadcast_rows",
    "convert_prediction",
    "get_accumulation_dtype",
]
