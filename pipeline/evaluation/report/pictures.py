"""Pictures with their hits, false and missed boxes. The boxes are SVG over a small JPEG, so that they can be hidden."""

import base64
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import cv2
import numpy as np

from pipeline.errors import ImageError
from pipeline.evaluation.mistakes import Mistakes
from pipeline.evaluation.orientation import pixels_as_labelled
from pipeline.evaluation.predictions import Prediction
from pipeline.evaluation.report.markup import points, shortened, tag
from pipeline.geometry import box_iou
from pipeline.images import decode

_SIDE = 800  # a picture's longer side, in SVG's units and at most in pixels
_JPEG_QUALITY = 72
_MOST_BOXES = 150  # of each outcome in a picture
_MOST_CAPTIONS = 30
_SAME_PLACE_IOU = 0.7
_LETTER_WIDTH = 10.3  # of the style sheet's font for captions
_CAPTION_HEIGHT = 22


class _Box(NamedTuple):
    outcome: str  # "hit", "false" or "missed"
    corners: np.ndarray  # [4,2], in the image's pixels
    column: int  # its class
    caption: str
    stands_out: bool  # it is what the card is there to show


class Pictures:
    """Makes the cards of a page. A picture is stored once, in `stored`, however many cards show it."""

    def __init__(self) -> None:
        self.stored = tag("svg", class_="stored")
        self._ids: dict[Path, str] = {}
        self._cards = 0

    def card(
        self, mistakes: Mistakes, image: int, title: str = "", other: tuple[Mistakes, int] | None = None
    ) -> Element:
        """One of a model's predictions, which fills the window when it is clicked.

        The mistakes get captions. With another model's prediction for the same picture, what differs from that does.
        """
        prediction = mistakes.evaluation.predictions[image]
        scale, size = _fitted(prediction)
        drawing = tag("svg", tag("use", href=f"#{self._store(prediction)}"), viewBox=f"0 0 {size[0]} {size[1]}")
        boxes = _boxes(mistakes, image)
        if other:
            other_boxes = _boxes(*other)
            boxes = [box._replace(stands_out=not _is_among(box, other_boxes)) for box in boxes]
        for box in boxes:
            style = f"{box.outcome} same" if other and not box.stands_out else box.outcome
            hint = tag("title", f"{box.outcome}: {box.caption}")
            drawing.append(tag("polygon", hint, points=points(box.corners * scale), class_=style))
        drawing.extend(_captions(boxes, scale, size))

        counts = {
            "hit": len(mistakes.hits.of_image(image).row),
            "false": len(mistakes.false.of_image(image).row),
            "missed": len(mistakes.missed.of_image(image).row),
        }
        tally = tag("span", class_="tally")
        tally.extend(tag("span", tag("i", class_=name), f"{count:,} {name}") for name, count in counts.items())
        if sum(counts.values()) > len(boxes):
            tally.append(tag("span", f"{len(boxes)} drawn"))
        path = prediction.sample.path
        caption = tag("figcaption", tag("b", shortened(title or path.name), title=shortened(str(path), 400)), tally)

        self._cards += 1
        card_id = f"card{self._cards}"
        enlarge = tag("a", drawing, href=f"#{card_id}")
        close = tag("a", "Close", href="#closed", class_="close")  # no element has that id, so nothing scrolls
        return tag("figure", tag("div", enlarge, caption, close, id=card_id), class_="card picture")

    def _store(self, prediction: Prediction) -> str:
        """The id of the prediction's picture."""
        path = prediction.sample.path
        if path not in self._ids:
            self._ids[path] = f"picture{len(self._ids)}"
            _, (width, height) = _fitted(prediction)
            try:
                picture = tag("image", href=_data_url(prediction), width=width, height=height)
                picture.set("preserveAspectRatio", "none")
            except ImageError as error:  # it has changed since the model ran
                picture = tag("text", f"Cannot show the picture: {error}", x=10, y=24, fill="white")
            picture.set("id", self._ids[path])
            self.stored.append(picture)
        return self._ids[path]


def _fitted(prediction: Prediction) -> tuple[float, tuple[int, int]]:
    """The factor from the image's pixels to SVG's units, and its width and height in those."""
    found = prediction.found
    scale = _SIDE / max(found.width, found.height)
    return scale, (max(1, round(found.width * scale)), max(1, round(found.height * scale)))


def _data_url(prediction: Prediction) -> str:
    pixels = pixels_as_labelled(prediction.sample, decode.decode(decode.read(str(prediction.sample.path))))
    pixels = np.ascontiguousarray(pixels)
    scale, size = _fitted(prediction)
    if scale < 1:
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    _, jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.tobytes()).decode()


def _boxes(mistakes: Mistakes, image: int) -> list[_Box]:
    """What is drawn on a picture. Mistakes come last, and so lie on top."""
    classes = mistakes.evaluation.main_score.classes
    boxes = []
    for outcome, objects in (("hit", mistakes.hits), ("missed", mistakes.missed), ("false", mistakes.false)):
        own = objects.of_image(image)
        captions = [shortened(classes[column].name, 24) for column in own.column[:_MOST_BOXES]]
        if outcome == "missed":
            corners = mistakes.metric.label_corners(mistakes.label_rows(own))
        else:
            found = mistakes.found_rows(own)
            corners = mistakes.metric.detection_corners(found)
            captions = [f"{name} {score:.2f}" for name, score in zip(captions, found.confidence, strict=False)]
        for index, caption in enumerate(captions):
            boxes.append(_Box(outcome, corners[index], own.column[index], caption, stands_out=outcome != "hit"))
    return boxes


def _is_among(box: _Box, others: list[_Box]) -> bool:
    """Whether one of the others has the same outcome and class, at about the same place."""
    alike = [other.corners for other in others if (other.outcome, other.column) == (box.outcome, box.column)]
    corners = np.array([box.corners, *alike])
    xyxy = np.hstack([corners.min(axis=1), corners.max(axis=1)])
    return bool((box_iou(xyxy[0], xyxy[1:]) >= _SAME_PLACE_IOU).any())


def _captions(boxes: list[_Box], scale: float, size: tuple[int, int]) -> list[Element]:
    """Captions for the boxes that stand out, above or below them, where they do not cover each other."""
    taken = np.empty((0, 4))
    captions: list[Element] = []
    for box in sorted((box for box in boxes if box.stands_out), key=lambda box: box.outcome != "false"):
        corners = box.corners * scale
        width = _LETTER_WIDTH * len(box.caption) + 8
        left = max(0.0, min(corners[:, 0].min(), size[0] - width))
        for wanted_top in (corners[:, 1].min() - _CAPTION_HEIGHT, corners[:, 1].max()):
            top = max(0.0, min(wanted_top, size[1] - _CAPTION_HEIGHT))
            room = np.array([left, top, left + width, top + _CAPTION_HEIGHT])
            if len(captions) < _MOST_CAPTIONS and not box_iou(taken, room).any():
                taken = np.vstack([taken, room])
                plate = tag("rect", x=left, y=top, width=width, height=_CAPTION_HEIGHT, rx=3)
                captions.append(tag("g", plate, tag("text", box.caption, x=left + 4, y=top + 16), class_=box.outcome))
                break
    return captions
