"""Measuring accuracy: the mAP, precision and recall of models on a labelled dataset, and their mistakes."""

from pipeline.evaluation.evaluate import evaluate_models
from pipeline.evaluation.options import EvalOptions
from pipeline.evaluation.result import Evaluation

__all__ = ["EvalOptions", "Evaluation", "evaluate_models"]
