"""A foreign ONNX file as it is: its image input, its metadata, and any of its tensors on ONNX Runtime."""

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from pipeline.errors import PipelineError, command, option
from pipeline.export.check import probe_pictures
from pipeline.export.foreign.conversion import widen_to_fp32
from pipeline.export.foreign.options import InputLayout
from pipeline.export.grey import to_grey
from pipeline.export.heads.tables import Table
from pipeline.export.sizes import DEFAULT_SIZE, Size, aligned, show_size
from pipeline.graph import onnxfile
from pipeline.graph.inference import open_session
from pipeline.graph.ops import STANDARD_DOMAINS, Graph, Ops, gs, replace, to_model


class PixelMask(NamedTuple):
    """The tensor of ones that stands for the input [B,H,W] by which `transformers` tells pixels from padding."""

    name: str
    dtype: np.dtype
    sides: list[int | None]  # None where they are the image's


class ForeignFile:
    """An ONNX file that another tool made, in FP32 and with the batch of images as its only input.

    Attributes:
        input_name, input_dtype: of that input.
        takes_integers: whether the file takes whole levels, from 0 to 255.
        is_nhwc: whether channels come last.
        is_grey: whether it takes one channel.
        size, batch: the (height, width) and the number of images that it is run with.
        has_free_size, has_free_batch: whether the file leaves those open.
        has_default_size: whether neither the file nor the user has said which size to use.
        pixel_mask: what has taken the place of that input, if the file had it.
    """

    def __init__(self, path: Path, layout: InputLayout | None, size: Size | None) -> None:
        self.path = path
        self.model, _ = onnxfile.load(path)
        self.metadata = onnxfile.metadata(self.model)
        widen_to_fp32(self.model)

        images = self._image_input()
        self.input_name = images.name
        self.takes_integers = _dtype(images).kind != "f"
        # TensorRT has no bytes inside a network, so they stay only where an operator needs them.
        if self.takes_integers and _is_only_cast(self.model.graph, images.name):
            images.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        self.input_dtype = _dtype(images)

        shape = onnxfile.declared_shape(images)
        if images.type.tensor_type.shape.dim[1].dim_param == "num_channels":  # as `transformers` models are exported
            shape[1] = 3
        self.is_nhwc = self._choose_layout(shape, layout) == "nhwc"
        self.is_grey = shape[3 if self.is_nhwc else 1] == 1
        sides = shape[1:3] if self.is_nhwc else shape[2:]
        self.size = self._choose_size(sides, size)
        self.has_free_size = None in sides
        self.has_default_size = self.has_free_size and not (size or self._noted_size())
        self._sides = sides
        self.batch = shape[0] or 1
        self.has_free_batch = shape[0] is None
        self.pixel_mask = self._remove_mask_input(images)
        self._remove_scale_input(images)

    @property
    def is_from_ultralytics(self) -> bool:
        return self.metadata.get("author") == "Ultralytics"

    def prefer_size(self, size: Size) -> None:
        """Use this size for the sides that the file leaves open."""
        self.size = (self._sides[0] or size[0], self._sides[1] or size[1])

    def literal(self, key: str) -> Any:
        """A metadata value, which YOLO exporters write as a Python literal. None if it is absent or something else."""
        try:
            return ast.literal_eval(self.metadata.get(key, "None"))
        except (ValueError, SyntaxError, TypeError, RecursionError):
            return None

    def no_detector(self, reason: str) -> PipelineError:
        """The error for a file that holds something else. `reason` continues a sentence about the file."""
        return PipelineError(
            f"{self.path} {reason}, so export cannot convert it into a detector. To build an engine from it as it is: "
            + command("build", self.path)
        )

    def extract(self, names: Sequence[str]) -> Graph:
        """The part of the graph that computes the named tensors, with a fixed input shape."""
        graph = gs.import_onnx(self.model)
        tensors = graph.tensors()
        graph.outputs = [tensors[name] for name in names]
        for output in graph.outputs:
            output.dtype = np.float32
            output.shape = None
        graph.cleanup(remove_unused_graph_inputs=True)
        others = [tensor.name for tensor in graph.inputs if tensor.name != self.input_name]
        if others:
            raise PipelineError(f"{self.path} needs {', '.join(others)} besides the image. Export it without that.")
        channels = 1 if self.is_grey else 3
        axes = [*self.size, channels] if self.is_nhwc else [channels, *self.size]
        graph.inputs[0].shape = [self.batch, *axes]
        domains = {*STANDARD_DOMAINS, *(node.domain for node in graph.nodes)}
        graph.import_domains = [entry for entry in self.model.opset_import if entry.domain in domains]
        return graph

    def probe_batch(self) -> np.ndarray:
        """One batch of test pictures: FP32 [B,3,H,W], from 0 to 1."""
        return probe_pictures(self.batch, *self.size)

    def feed(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """ONNX Runtime's input for images [B,3,H,W] that are already in the file's own units."""
        if self.is_grey:
            images = to_grey(images)
        if self.is_nhwc:
            images = images.transpose(0, 2, 3, 1)
        if self.input_dtype.kind != "f":
            images = images.round()
        return {self.input_name: np.ascontiguousarray(images, self.input_dtype)}

    def run(self, graph: Graph, images: np.ndarray, inner_names: Sequence[str] = ()) -> list[np.ndarray]:
        """Run an extracted graph. Returns its outputs, and then the tensors in `inner_names`."""
        model = to_model(graph)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner_names)
        try:
            return list(open_session(model).run(None, self.feed(images)))
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            fix = "Export it again."
            if self.has_free_size:
                fix = f"Give the size it was trained at with {option('imgsz')}."
            raise PipelineError(
                f"{self.path} does not run on ONNX Runtime at size {show_size(self.size)} "
                f"({error.__cause__ or error}). {fix}"
            ) from error

    def sample(self, table: Table, images: np.ndarray) -> np.ndarray:
        """What the first piece of a table holds for the first image: [rows,columns]."""
        piece = table.pieces[0]
        (output,) = self.run(self.extract([piece.name]), images)
        values = output.reshape(len(images), -1)[0]
        if piece.planes:
            values = values.reshape(piece.planes, -1).T
        return values.reshape(-1, table.width)[:, table.start : table.stop]

    def _image_input(self) -> onnx.ValueInfoProto:
        inputs = onnxfile.fed_inputs(self.model)
        images = [value for value in inputs if len(onnxfile.declared_shape(value)) == 4]
        if len(images) != 1:
            listed = ", ".join(f"{value.name} {onnxfile.declared_shape(value)}" for value in inputs)
            raise self.no_detector(f"takes {listed or 'no input'}, not one batch of images")
        return images[0]

    def _remove_mask_input(self, images: onnx.ValueInfoProto) -> PixelMask | None:
        """Make ones of the input `pixel_mask`."""
        masks = [value for value in onnxfile.fed_inputs(self.model) if value.name == "pixel_mask"]
        if not masks or len(onnxfile.declared_shape(masks[0])) != 3:
            return None
        graph = gs.import_onnx(self.model)
        tensors = graph.tensors()
        mask = tensors[masks[0].name]
        ops = Ops(graph)
        shape = ops("Gather", ops("Shape", tensors[images.name]), [0, 2, 3])
        declared = onnxfile.declared_shape(masks[0])
        fixed = np.array([length or 0 for length in declared], np.int64)
        ones = ops("Expand", np.ones(1, mask.dtype), ops("Where", fixed > 0, fixed, shape))
        replace(mask, ones)
        graph.inputs.remove(mask)
        self.model.graph.CopyFrom(to_model(graph).graph)
        if ones.name not in graph.tensors():  # nothing reads it
            return None
        return PixelMask(ones.name, mask.dtype, declared[1:])

    def _remove_scale_input(self, images: onnx.ValueInfoProto) -> None:
        """Make ones of a second input [B,2], which scales boxes back to the photo. That is the runtime's job."""
        graph = self.model.graph
        others = [value for value in onnxfile.fed_inputs(self.model) if value.name != images.name]
        if len(others) == 1 and onnxfile.declared_shape(others[0])[1:] == [2]:
            scales = others.pop()
            ones = np.ones((self.batch, 2), _dtype(scales))
            graph.initializer.append(onnx.numpy_helper.from_array(ones, scales.name))
        del graph.input[:]
        graph.input.extend([images, *others])

    def _choose_layout(self, shape: list[int | None], asked: InputLayout | None) -> InputLayout:
        channels: dict[InputLayout, int | None] = {"nchw": shape[1], "nhwc": shape[3]}
        possible = [layout for layout, count in channels.items() if count in (1, 3)]
        if not possible:
            possible = [layout for layout, count in channels.items() if count is None]
        if not possible:
            raise PipelineError(f"{self.path} takes {shape}, but only models with one or three channels are supported")
        if asked and asked not in possible:
            raise PipelineError(
                f"{option('layout', asked)} does not fit the input of {self.path}, {shape}. Leave it out."
            )
        if not asked and len(possible) > 1:
            raise PipelineError(
                f"the input of {self.path}, {shape}, may be NCHW or NHWC. Say which with {option('layout')}."
            )
        return asked or possible[0]

    def _choose_size(self, sides: list[int | None], asked: Size | None) -> Size:
        """The sides that the input fixes; for the others, the user's size, else the metadata's, else the default."""
        noted = self._noted_size()
        wanted = asked or noted or DEFAULT_SIZE
        size = (sides[0] or wanted[0], sides[1] or wanted[1])
        if asked and size != asked:
            raise PipelineError(
                f"{self.path} has its size, {show_size(size)}, built in. "
                f"Leave out {option('imgsz')}, or export it again."
            )
        if all(sides):
            return size
        stride = self.literal("stride")
        if isinstance(stride, int) and stride > 0:
            return aligned(size, stride)
        return size

    def _noted_size(self) -> Size | None:
        match self.literal("imgsz"):
            case [int(height), int(width)]:
                return height, width
        return None


def _dtype(value: onnx.ValueInfoProto) -> np.dtype:
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _is_only_cast(graph: onnx.GraphProto, name: str) -> bool:
    """Whether the values of a tensor are at most moved about before a Cast converts them."""
    for node in graph.node:
        if name not in node.input or node.op_type in ("Cast", "Shape"):
            continue
        moves = node.op_type in ("Identity", "Transpose", "Gather", "Slice")
        if not (moves and _is_only_cast(graph, node.output[0])):
            return False
    return True
