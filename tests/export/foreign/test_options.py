"""The options for foreign files, as a Python program gives them."""

from pathlib import Path

import numpy as np
import pytest

from pipeline import PipelineError
from pipeline.export.foreign import ForeignOptions, adopt
from pipeline.export.foreign.families import FAMILIES
from pipeline.export.foreign.options import CHOICES
from tests.export.foreign.graphs import Offsets, save


@pytest.mark.parametrize(
    ("name", "forms", "value"),
    [
        ("mean", [0.5, "0.5", "0.5,0.5,0.5", [0.5] * 3, np.full(3, 0.5), np.float32(0.5)], (0.5, 0.5, 0.5)),
        ("mean", [0, "0"], (0, 0, 0)),
        ("variances", [1, "1,1,1,1"], (1, 1, 1, 1)),
        ("outputs", ["boxes,scores", ["boxes", "scores"]], ("boxes", "scores")),
        ("background", [0, "0", np.int64(0)], 0),
        ("background", ["none"], -1),
        ("anchors", ["anchors.npy"], Path("anchors.npy")),
    ],
)
def test_each_form_of_a_value_gives_the_same_option(name, forms, value):
    for form in (*forms, value):
        assert getattr(ForeignOptions(**{name: form}), name) == value


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("head", "yolov99"),
        ("channels", "grey"),
        ("input_range", 256),
        ("mean", (1, 2)),
        ("mean", "a,b,c"),
        ("mean", float("nan")),
        ("std", (1, 0, 1)),
        ("pad", 256),
        ("pad", 0.5),
        ("background", -2),
        ("background", "first"),
        ("anchor_scale", 0),
        ("anchor_scale", float("inf")),
    ],
)
def test_a_bad_value_is_refused_by_its_keyword(name, value):
    with pytest.raises(PipelineError, match=f"^{name} "):
        ForeignOptions(**{name: value})


def test_zeros_count_as_given():
    options = ForeignOptions(pad=0, background=0)
    assert options.given() == ["pad", "background"]
    assert options.over(ForeignOptions(pad=9, head="ssd")) == ForeignOptions(pad=0, background=0, head="ssd")


def test_every_head_has_a_family():
    assert tuple(FAMILIES) == CHOICES["head"]


@pytest.mark.filterwarnings("ignore")
def test_a_program_is_told_keywords_and_not_flags(tmp_path):
    path = save(Offsets(), tmp_path / "model.onnx")
    with pytest.raises(PipelineError, match="head='ssd' or head='efficientdet' or head='generic'"):
        adopt(path)
