"""Telling DETR where a picture ends, so that it can keep its shape on a canvas of one size.

DETR is trained on padded batches, with a mask of each picture's own pixels, and gives boxes in shares of the picture.
An export has only the canvas as its input. So the graph finds the border itself: the last rows and columns that have
nothing but the border's grey. A picture that ends in rows of just that grey is read as if they were cut off, which
moves no box.
"""

from dataclasses import replace

import numpy as np

from pipeline.errors import PipelineError, option
from pipeline.export.check import probe_pictures
from pipeline.export.foreign.families import FAMILIES
from pipeline.export.foreign.file import ForeignFile
from pipeline.export.foreign.identification import Identity
from pipeline.graph import ops as graphs
from pipeline.graph.ops import Ops, Tensor, gs, to_model
from pipeline.spec import Canvas


def needs_mask(file: ForeignFile, identity: Identity) -> bool:
    """Whether pictures are padded for a network that can be told so."""
    can_be_told = FAMILIES[identity.family].padded_size is not None and file.pixel_mask is not None
    return can_be_told and identity.canvas.resize == "top-left"


def mask_padding(file: ForeignFile, identity: Identity) -> None:
    """Make the file's graph mask the border and give boxes in shares of the canvas, and `identity` read those."""
    assert file.pixel_mask is not None
    if not _is_laid_out_as_usual(file, identity):
        raise PipelineError(
            f"the input or the boxes of {file.path} are not those of `transformers`, so its border cannot be masked. "
            f"Add {option('resize', 'stretch')}."
        )
    graph = gs.import_onnx(file.model)
    tensors = graph.tensors()
    ops = Ops(graph)
    height, width = file.size

    normalisation = identity.normalisation
    border = normalisation.apply(np.full((1, 3, 1, 1), identity.canvas.pad / 255, np.float32))
    distance = ops("Abs", ops("Sub", tensors[file.input_name], border))
    levels_off = ops.reduce("ReduceMax", ops("Mul", distance, 255 / normalisation.gain), axis=1)
    rows = _used_length(ops, ops.reduce("ReduceMax", levels_off, axis=2), height)
    columns = _used_length(ops, ops.reduce("ReduceMax", levels_off, axis=1), width)

    mask_height, mask_width = file.pixel_mask.sides
    in_rows = ops("Reshape", _is_within(ops, rows, height, mask_height or height), [0, -1, 1])
    in_columns = ops("Reshape", _is_within(ops, columns, width, mask_width or width), [0, 1, -1])
    mask = ops.cast(ops("Mul", in_rows, in_columns), file.pixel_mask.dtype)
    graphs.replace(tensors[file.pixel_mask.name], mask)

    table = identity.head.boxes
    (piece,) = table.pieces
    shares = ops("Div", ops.concat([columns, rows] * 2, axis=1), np.array([width, height] * 2, np.float32))
    boxes = ops("Mul", tensors[piece.name], ops("Reshape", shares, [0, 1, 4]))
    boxes.dtype = np.float32
    graph.outputs.append(boxes)
    identity.head.boxes = replace(table, pieces=(replace(piece, name=boxes.name),))
    file.model.graph.CopyFrom(to_model(graph).graph)


def padded_probes(count: int, canvas: Canvas) -> np.ndarray:
    """Test pictures whose borders differ, so that a mask which reaches another picture of the batch is noticed."""
    images = probe_pictures(count, canvas.height, canvas.width)
    images[0::2, :, canvas.height // 2 :] = canvas.pad / 255
    images[1::2, :, :, canvas.width // 2 :] = canvas.pad / 255
    return images


def _is_laid_out_as_usual(file: ForeignFile, identity: Identity) -> bool:
    """Whether a file takes colour planes, and yields boxes [B,queries,4] in shares of the picture."""
    table = identity.head.boxes
    coding = identity.head.coding
    has_own_tensor = table.width == 4 and len(table.pieces) == 1 and not table.pieces[0].planes
    in_shares = coding.scale != (1, 1) and not coding.y_first
    return has_own_tensor and in_shares and not (file.is_nhwc or file.is_grey or file.takes_integers)


def _used_length(ops: Ops, levels_off: Tensor, length: int) -> Tensor:
    """[B,1]: how many lines the picture takes, from each line's greatest difference to the border [B,length].

    It is at least 1, since attention needs something to attend to.
    """
    is_used = ops.cast(ops("Greater", levels_off, 0.5), np.float32)
    numbers = np.arange(1, length + 1, dtype=np.float32)
    last = ops.reduce("ReduceMax", ops("Mul", is_used, numbers), axis=1, keepdims=True)
    return ops("Max", last, 1.0)


def _is_within(ops: Ops, used: Tensor, length: int, steps: int) -> Tensor:
    """[B,steps]: 1 for each step across a canvas of `length` that starts inside the `used` part, and else 0."""
    starts = np.arange(steps, dtype=np.float32) * np.float32(length / steps)
    return ops.cast(ops("Greater", used, starts), np.float32)
