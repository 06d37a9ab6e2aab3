"""Measuring accuracy: COCO mAP of models on a labelled dataset."""

from pipeline.evaluation.evaluate import EvalOptions, Evaluation, evaluate_models

__all__ = ["EvalOptions", "Evaluation", "evaluate_models"]
