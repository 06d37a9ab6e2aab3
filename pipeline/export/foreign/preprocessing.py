"""How a foreign file wants its images prepared: by its family's habit, unless the user or its own graph differ."""

from dataclasses import dataclass, replace

import numpy as np

from pipeline.errors import PipelineError, option
from pipeline.export.foreign.anatomy import Anatomy
from pipeline.export.foreign.families import Family
from pipeline.export.foreign.options import CHOICES, ForeignOptions
from pipeline.export.foreign.rfdetr import read_notes
from pipeline.export.sizes import show_size
from pipeline.graph.ops import Node
from pipeline.graph.patterns import constant_value
from pipeline.spec import Canvas


@dataclass(frozen=True)
class Normalisation:
    """From our input to the file's: its channel c is `images[:, order[c]] * gain[c] + offset[c]`."""

    order: list[int]
    gain: np.ndarray  # FP32 [1,3,1,1]
    offset: np.ndarray  # FP32 [1,3,1,1]

    @classmethod
    def of(cls, options: ForeignOptions) -> "Normalisation":
        """The normalisation that completed options describe."""
        mean = np.reshape(options.mean or (0, 0, 0), (1, 3, 1, 1))
        std = np.reshape(options.std or (1, 1, 1), (1, 3, 1, 1))
        white = options.input_range or 1
        return cls(
            order=[2, 1, 0] if options.channels == "bgr" else [0, 1, 2],
            gain=(white / std).astype(np.float32),
            offset=(-mean / std).astype(np.float32),
        )

    def apply(self, images: np.ndarray) -> np.ndarray:
        """Turn RGB [B,3,H,W] from 0 to 1 into the file's own units."""
        return np.asarray(images[:, self.order] * self.gain + self.offset)


def complete_options(anatomy: Anatomy, family: Family, asked: ForeignOptions) -> ForeignOptions:
    """The user's options over the family's defaults. Raises an error that names all that are still missing."""
    options = asked.over(_applicable_defaults(anatomy, family, asked))
    if anatomy.file.is_grey:
        options = _for_one_channel(anatomy, options, asked)
    needed = ["channels", "input_range", "resize"]
    if not family.has_one_table:
        needed.append("boxes")
    missing = [option(name, "|".join(map(str, CHOICES[name]))) for name in needed if getattr(options, name) is None]
    if missing:
        if options.input_range is None:
            missing.append(f"(and {option('mean')} and {option('std')}, if its input has them)")
        raise PipelineError(f"{anatomy.file.path} does not tell everything. Add {' '.join(missing)}.")
    if asked.pad is not None and options.resize == "stretch":
        raise PipelineError(
            f"{option('pad')}: a stretched image has no border. Leave it out, or change {option('resize')}."
        )
    return options


def canvas_for(anatomy: Anatomy, family: Family, options: ForeignOptions) -> Canvas:
    """The canvas that completed options describe."""
    canvas = Canvas(*anatomy.file.size, resize=options.resize or Canvas.resize)
    if options.pad is not None:
        canvas = replace(canvas, pad=options.pad)
    if canvas.resize == "center":
        canvas = replace(canvas, margin=family.margin)
    return canvas


def describe_input(options: ForeignOptions) -> str:
    """The preparation that completed options describe, in words."""
    words = [str(options.channels).upper(), f"0-{options.input_range}"]
    for name, values in (("mean", options.mean), ("std", options.std)):
        if values:
            words.append(f"{name} " + ",".join(f"{value:g}" for value in values))
    return f"its input is {', '.join(words)}, resized {options.resize}"


def refuse_own_resizing(anatomy: Anatomy) -> None:
    """Raise if the graph resizes its input, since boxes in pixels might then be those of either size."""
    file = anatomy.file
    for node in anatomy.preprocessing:
        shape = anatomy.shape(node.outputs[0])
        if node.op not in ("Resize", "Upsample") or file.size in (shape[2:], shape[1:3]):
            continue
        sides = shape[2:] if shape[1] in (1, 3) else shape[1:3]
        size = show_size((sides[0], sides[-1]))
        fix = f"Add {option('imgsz', size)}." if file.has_free_size else "Export it with an input of that size."
        raise PipelineError(f"{file.path} resizes its input to {size} itself. {fix}")


def _applicable_defaults(anatomy: Anatomy, family: Family, asked: ForeignOptions) -> ForeignOptions:
    """The family's defaults, without those that the graph or the user's options make void."""
    defaults = family.defaults
    file = anatomy.file
    # The way of a mask through the network builds a fixed batch size in, beyond what we can free.
    if family.padded_size and file.pixel_mask and file.has_free_size and file.has_free_batch:
        defaults = replace(defaults, resize="top-left")
    notes = read_notes(file)
    if notes is not None:
        defaults = notes.normalisation.over(defaults)
    # What a graph does to its input itself replaces the family's habit, in a way that only the user knows.
    if any(node.op in ("Add", "Sub", "Mul", "Div") for node in anatomy.preprocessing):
        defaults = _with_plain_range(defaults, None)
    if any(map(_reorders_channels, anatomy.preprocessing)):
        defaults = replace(defaults, channels=None)

    # The family's mean and deviation are made for the family's range.
    asked_range = _asked_range(asked)
    if asked_range is not None and asked_range != defaults.input_range:
        defaults = _with_plain_range(defaults, asked_range)

    if file.takes_integers:
        if asked.mean or asked.std or asked.input_range == 1:
            raise PipelineError(f"{file.path} takes whole levels from 0 to 255, so it cannot take them normalised")
        defaults = _with_plain_range(defaults, 255)
    return defaults


def _for_one_channel(anatomy: Anatomy, options: ForeignOptions, asked: ForeignOptions) -> ForeignOptions:
    """The options for a grey file, whose channel is mixed from RGB and has one mean and one deviation."""
    path = anatomy.file.path
    if asked.channels:
        raise PipelineError(f"{path} takes one channel, which has no order. Leave out {option('channels')}.")
    if len(set(options.mean or ())) > 1 or len(set(options.std or ())) > 1:
        raise PipelineError(f"{path} takes one channel. Give {option('mean')} and {option('std')} one number each.")
    return replace(options, channels="rgb")


def _with_plain_range(options: ForeignOptions, input_range: int | None) -> ForeignOptions:
    return replace(options, input_range=input_range, mean=None, std=None)


def _asked_range(asked: ForeignOptions) -> int | None:
    """The value of white that the user gave, or that their mean and deviation imply. Zeros and ones fit either."""
    numbers = {*(asked.mean or ()), *(asked.std or ())} - {0, 1}
    if not numbers:
        return asked.input_range
    implied = 255 if any(abs(number) > 1 for number in numbers) else 1
    if asked.input_range not in (None, implied):
        raise PipelineError(
            f"{option('mean')} and {option('std')} are on a scale to {implied}, "
            f"which contradicts {option('input_range')}"
        )
    return implied


def _reorders_channels(node: Node) -> bool:
    """Whether a node may turn RGB into BGR: a backward Slice, a Gather of three, or a Concat of three."""
    if node.op == "Slice" and len(node.inputs) == 5:
        steps = constant_value(node.inputs[4])
        return steps is not None and bool((steps < 0).any())
    if node.op == "Gather":
        indices = constant_value(node.inputs[1])
        return indices is not None and indices.size == 3
    return node.op == "Concat" and len(node.inputs) == 3
