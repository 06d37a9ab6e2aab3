"""The optimisation profile: the least, usual and largest shape of each input."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import onnx

from pipeline.errors import PipelineError, option
from pipeline.graph.onnxfile import declared_shape, fed_inputs
from pipeline.spec import INPUT, Spec

Shape = tuple[int, ...]

_SHAPE = r"[1-9]\d*(?:x[1-9]\d*)*"
_ENTRY = re.compile(rf"(?P<name>.+?):(?P<shapes>{_SHAPE}(?::{_SHAPE}:{_SHAPE})?)")


class ShapeRange(NamedTuple):
    """The shapes that an engine takes for one input. TensorRT calls them MIN, OPT and MAX."""

    least: Shape
    usual: Shape  # the one that it is tuned for
    most: Shape


Profile = dict[str, ShapeRange]


def parse_shapes(entries: Sequence[str]) -> Profile:
    """Read entries such as `name:1x3x480x640` or `name:MIN:OPT:MAX`. Commas separate several inputs in one entry."""
    profile = {}
    for text in entries:
        for entry in text.split(","):
            name, shapes = _parse_entry(entry)
            profile[name] = shapes
    return profile


def _parse_entry(entry: str) -> tuple[str, ShapeRange]:
    match = _ENTRY.fullmatch(entry.strip())
    if not match:
        raise PipelineError(f"cannot read the shape {entry!r}. Write name:1x3x480x640, or name:MIN:OPT:MAX.")
    shapes = [tuple(map(int, text.split("x"))) for text in match["shapes"].split(":")]
    if len(shapes) == 1:
        shapes *= 3
    has_one_rank = len({len(shape) for shape in shapes}) == 1
    if not has_one_rank or not all(least <= usual <= most for least, usual, most in zip(*shapes, strict=True)):
        raise PipelineError(f"in {entry!r}, the shapes must have one rank and rise from MIN to OPT to MAX")
    return match["name"], ShapeRange(*shapes)


def profile_for(
    model: onnx.ModelProto, spec: Spec | None, batch: int | None, given: Profile, usual_batch: int = 32
) -> Profile:
    """The profile for all inputs of a model.

    Args:
        model: any graph.
        spec: its description, if it is one of our detectors. Then the profile spans its canvases.
        batch: the user's largest batch size. A dynamic first dimension runs from 1 to this.
        given: the user's shapes, for graphs that are not our detectors.
        usual_batch: the largest batch size if the user gave none.

    Raises:
        PipelineError: if `batch` or `given` does not fit the graph, or an input's size is not known without `given`.
    """
    inputs = {value.name: declared_shape(value) for value in fed_inputs(model)}
    for name in given:
        if name not in inputs:
            raise PipelineError(f"the model has no input {name!r}; it has {', '.join(inputs)}")
    if given and (spec or batch):
        raise PipelineError(
            f"{option('shapes')} is for graphs that are not our detectors, and replaces {option('batch')}. "
            "Leave it out."
        )

    profile = dict(given)
    for name, declared in inputs.items():
        if name in given:
            if not all(_is_allowed(shape, declared) for shape in given[name]):
                raise PipelineError(f"{option('shapes')} does not fit the input {name}, which is {_show(declared)}")
        elif declared:  # a scalar needs no profile
            fixed_batch = declared[0]
            if batch and fixed_batch not in (None, batch):
                raise PipelineError(
                    f"the batch size of this graph is fixed at {fixed_batch}. Leave out {option('batch')}."
                )
            smallest, largest = _shapes_per_image(name, declared, spec)
            full = (fixed_batch or batch or usual_batch, *largest)
            profile[name] = ShapeRange(least=(fixed_batch or 1, *smallest), usual=full, most=full)
    return profile


def _shapes_per_image(name: str, declared: list[int | None], spec: Spec | None) -> tuple[Shape, Shape]:
    """The smallest and the largest shape of an input, without its first dimension."""
    if spec and name == INPUT:
        return (3, *spec.canvas.least), (3, spec.canvas.height, spec.canvas.width)
    shape = tuple(length for length in declared[1:] if length is not None)
    if len(shape) < len(declared) - 1:
        example = option("shapes", f"{name}:1x3x480x640")
        raise PipelineError(f"the input {name} is {_show(declared)}. Give its size: {example}, for example.")
    return shape, shape


def _is_allowed(shape: Shape, declared: list[int | None]) -> bool:
    if len(shape) != len(declared):
        return False
    return all(fixed in (None, length) for fixed, length in zip(declared, shape, strict=True))


def _show(declared: list[int | None]) -> str:
    return "x".join(str(length or "?") for length in declared)
