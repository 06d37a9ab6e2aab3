"""Choosing among results, describing them and converting them."""

import json
import pickle

import numpy as np
import pytest

from pipeline import Detections, Failure, ImageError, rle


@pytest.fixture
def found():
    """Three objects with every field. In each array, row i holds i somewhere."""
    rows = np.arange(3)
    return Detections(
        xyxy=np.float32([[0, 0, 4, 4], [1, 0, 5, 5], [2, 0, 6, 6]]),
        confidence=np.float32([0.9, 0.8, 0.7]),
        class_id=np.int32([0, 1, 0]),
        names=("person", "car", "dog"),
        width=8,
        height=6,
        source="a.mp4",
        keypoints=np.tile(rows[:, None, None], (1, 2, 3)).astype(np.float32),
        corners=np.tile(rows[:, None, None], (1, 4, 2)).astype(np.float32),
        rle=["01_1", "11^1", "21]1"],  # pixel i of 48
        frame=7,
        time=0.5,
        track_id=rows + 10,
        events=[{"event": "cross"}],
    )


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (1, [1]),
        (np.int64(-1), [2]),
        (slice(1, None), [1, 2]),
        (slice(None, None, -1), [2, 1, 0]),
        ([2, 0, 2], [2, 0, 2]),
        ([], []),
        ([True, False, True], [0, 2]),
        (np.zeros(3, bool), []),
    ],
)
def test_a_selection_keeps_all_fields_in_step(found, index, rows):
    chosen = found[index]
    assert chosen.xyxy[:, 0].tolist() == chosen.keypoints[:, 0, 0].tolist() == chosen.corners[:, 0, 0].tolist() == rows
    assert chosen.track_id.tolist() == [10 + row for row in rows]
    assert chosen.confidence.tolist() == pytest.approx([0.9 - row / 10 for row in rows])
    assert chosen.class_name == [("person", "car", "person")[row] for row in rows]
    assert [rle.decode(text, 6, 8).T.argmax() for text in chosen.rle] == rows
    assert (chosen.source, chosen.frame, chosen.time, chosen.events) == ("a.mp4", 7, 0.5, found.events)
    assert not np.shares_memory(chosen.xyxy, found.xyxy)


@pytest.mark.parametrize("index", [3, [True, False], 1.0, "person", True, (0, 1), None, np.zeros((3, 4), int)])
def test_an_index_that_does_not_fit_is_refused(found, index):
    with pytest.raises((IndexError, TypeError)):
        found[index]


def test_iteration_gives_each_object(found):
    assert [(len(one), one.track_id[0]) for one in found] == [(1, 10), (1, 11), (1, 12)]


def test_class_names_are_a_mask_beside_a_name_and_otherwise_a_list(found):
    names = found.class_name
    assert found[names == "person"].track_id.tolist() == [10, 12]
    assert found[(names != "person") & (found.confidence > 0.5)].track_id.tolist() == [11]
    assert len(found[[]][found[[]].class_name == "car"]) == 0
    plain = ["person", "car", "person"]
    assert (names == plain) is True and (names != plain) is False
    assert names.count("person") == 2 and "car" in names and "dog" not in names
    assert json.loads(json.dumps(names)) == pickle.loads(pickle.dumps(names)) == plain
    assert repr(names) == repr(plain)


def test_comparing_with_a_misspelt_class_warns_once(found, caplog):
    for name in ("dog", "persn", "persn"):
        assert len(found[found.class_name == name]) == 0
    assert caplog.messages == ["warning: the model has no class 'persn'. Did you mean 'person'?"]


def test_the_repr_is_one_line(found):
    assert repr(found) == "<Detections in 'a.mp4', 8x6, frame 7: 2 person, 1 car>"
    assert repr(found[1]) == "<Detections in 'a.mp4', 8x6, frame 7: car #11 0.80 at [1, 0, 5, 5]>"
    assert repr(found[[]]).endswith(": nothing>")


def test_a_failure_has_a_record_and_no_picture():
    failure = Failure("a.jpg", "it is empty")
    assert failure.to_dict() == {"source": "a.jpg", "error": "it is empty"}
    with pytest.raises(ImageError, match="it is empty"):
        failure.plot()


def test_results_convert_to_supervision(found):
    supervision = pytest.importorskip("supervision")
    converted = found.to_supervision()
    assert isinstance(converted, supervision.Detections) and (converted.xyxy == found.xyxy).all()
    assert converted["class_name"].tolist() == ["person", "car", "person"]
    assert converted.tracker_id.tolist() == [10, 11, 12]
