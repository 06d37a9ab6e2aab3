"""Measuring accuracy: the mAP, precision and recall of models on a labelled dataset, and their mistakes."""

from pipeline.evaluation.evaluate import EvalOptions, evaluate_models
from pipeline.evaluation.evaluation import Evaluation

__all__ = ["EvalOptions", "Evaluation", "evaluate_models"]
