"""The optimisation profile: the least, usual and largest shape of each input."""

import re
from collections.abc import Sequence

import onnx

from pipeline.errors import PipelineError
from pipeline.spec import INPUT, Spec

Shape = tuple[int, ...]
Profile = dict[str, tuple[Shape, Shape, Shape]]


def parse_shapes(entries: Sequence[str]) -> Profile:
    """`name:1x3x480x640` or `name:MIN:OPT:MAX`; commas or repeats of the flag separate inputs."""
    profile: Profile = {}
    for entry in (part for text in entries for part in text.split(",")):
        shape = r"[1-9]\d*(?:x[1-9]\d*)*"
        found = re.fullmatch(rf"(.+?):({shape})(?::({shape}):({shape}))?", entry.strip())
        if not found:
            raise PipelineError(f"cannot read the shape {entry!r}. Write name:1x3x480x640, or name:MIN:OPT:MAX.")
        least, usual, most = (tuple(map(int, (found[i] or found[2]).split("x"))) for i in (2, 3, 4))
        if not len(least) == len(usual) == len(most) or any(
            not a <= b <= c for a, b, c in zip(least, usual, most, strict=True)
        ):
            raise PipelineError(f"in {entry!r}, the shapes must have one rank and rise from MIN to OPT to MAX")
        profile[found[1]] = least, usual, most
    return profile


def profile_for(
    model: onnx.ModelProto, spec: Spec | None, batch: int | None, given: Profile, usual_batch: int = 32
) -> Profile:
    """What `given` says; else a dynamic first dimension runs from 1 to `batch`."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = {i.name: [max(d.dim_value, 0) for d in i.type.tensor_type.shape.dim] for i in model.graph.input}
    inputs = {name: dims for name, dims in inputs.items() if name not in weights}
    if unknown := given.keys() - inputs.keys():
        raise PipelineError(f"the model has no input {unknown.pop()!r}; it has {', '.join(inputs)}")
    if given and (spec or batch):
        raise PipelineError("--shapes is for graphs that are not our detectors, and replaces --batch. Leave it out.")

    profile, most = dict(given), batch or usual_batch
    for name, dims in inputs.items():
        shown = "x".join(str(size or "?") for size in dims)
        if name in given:
            fits = (len(s) == len(dims) and all(d in (0, n) for d, n in zip(dims, s, strict=True)) for s in given[name])
            if not all(fits):
                raise PipelineError(f"--shapes does not fit the input {name}, which is {shown}")
            continue
        if batch and dims and dims[0] not in (0, batch):
            raise PipelineError(f"the batch size of this graph is fixed at {dims[0]}. Leave out --batch.")
        least = usual = tuple(dims[1:])
        if spec and name == INPUT:
            least, usual = (3, *spec.canvas.least), (3, spec.canvas.height, spec.canvas.width)
        if 0 in usual:
            raise PipelineError(
                f"the input {name} is {shown}. Give its size: --shapes {name}:1x3x480x640, for example."
            )
        if dims:
            profile[name] = (dims[0] or 1, *least), (dims[0] or most, *usual), (dims[0] or most, *usual)
    return profile
