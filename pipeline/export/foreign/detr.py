"""The DETR family, whose decoder turns each of a few hundred queries into one box. Layers tell them apart."""

from pipeline.export.foreign.anatomy import RESHAPING, Anatomy, last_operator
from pipeline.export.foreign.options import BoxOrder, FamilyName
from pipeline.export.heads.tables import Table
from pipeline.graph.ops import Node, Tensor, producer
from pipeline.graph.patterns import CONVOLUTIONS

QUERY_FAMILIES: list[FamilyName] = ["detr", "rtdetr", "dfine", "rfdetr"]

_MOVING = RESHAPING | {"Concat", "Gather", "Slice", "Split"}
_LEAST_PATCH = 8  # pixels. ConvNeXt and Swin start with patches of 4, vision transformers with 12 or more


def has_queries(anatomy: Anatomy, table: Table) -> bool:
    """Whether a table comes from attention and then a linear layer, where other detectors end in a convolution."""
    sources = {id(node) for node in anatomy.ancestors([_tensor(anatomy, table)])}
    layers = [node for node in anatomy.learned if id(node) in sources]
    has_attention = any(_is_attention(anatomy, node) for node in layers)
    return has_attention and layers[-1].op not in CONVOLUTIONS


def possible_families(anatomy: Anatomy, boxes: Table) -> list[FamilyName]:
    """The family of a network with queries, or all of them and "generic" if it is built like none.

    Relatives such as Deformable DETR, Conditional DETR and DEIMv2 prepare images or score in other ways, so each
    family must show all of its marks.
    """
    tensor = _tensor(anatomy, boxes)
    decoding = {node.op for node in anatomy.decoding(tensor)}
    layers = anatomy.ancestors([tensor])
    operators = {node.op for node in layers}
    if "GridSample" not in operators:
        if "TopK" not in operators and _is_sigmoid_of_linear_layer(anatomy, tensor):
            return ["detr"]
    elif _has_plain_encoder(anatomy, layers):
        if _cuts_patches(anatomy):
            if "Exp" in decoding:  # it scales the sizes of its proposals
                return ["rfdetr"]
        elif _refines_by_bins(anatomy, layers):
            return ["dfine"]
        elif "Sigmoid" in decoding:
            return ["rtdetr"]
    return [*QUERY_FAMILIES, "generic"]


def holds_logits(anatomy: Anatomy, table: Table) -> bool:
    """Whether a table is what linear layers yield, with nothing computed from it."""
    decoding = anatomy.decoding(_tensor(anatomy, table))
    return all(node.op in _MOVING | {"Add"} for node in decoding)


def box_order(anatomy: Anatomy, boxes: Table) -> BoxOrder:
    """Centres and sizes, as the network yields them, unless the file's postprocessing has made corners of them."""
    for node in anatomy.decoding(_tensor(anatomy, boxes)):
        if node.op == "Concat":
            operators = [last_operator(part, skipping=RESHAPING) for part in node.inputs]
            if operators in (["Sub", "Add"], ["Sub", "Sub", "Add", "Add"]):
                return "xyxy"
            break
    return "cxcywh"


def _tensor(anatomy: Anatomy, table: Table) -> Tensor:
    return anatomy.tensors[table.pieces[0].name]


def _is_attention(anatomy: Anatomy, node: Node) -> bool:
    """Whether a node multiplies values by weights from a softmax. Exporters may put a guard against NaN between."""
    if node.op != "MatMul" or node.inputs[1].name not in anatomy.from_pixels:
        return False
    weights = node.inputs[0]
    guard = producer(weights, "Where")
    if guard is not None:
        weights = guard.inputs[2]
    return last_operator(weights, skipping=RESHAPING) == "Softmax"


def _is_sigmoid_of_linear_layer(anatomy: Anatomy, tensor: Tensor) -> bool:
    """Whether boxes are predicted outright, and not as shifts from reference points."""
    nodes = [node for node in anatomy.decoding(tensor) if node.op not in RESHAPING]
    if [node.op for node in nodes] not in (["Sigmoid"], ["Sigmoid", "Add"]):
        return False
    return all(_adds_bias(anatomy, node) for node in nodes[1:])


def _adds_bias(anatomy: Anatomy, node: Node) -> bool:
    """Whether an Add's other input is one row of constants."""
    constants = [tensor for tensor in node.inputs if tensor.name not in anatomy.from_pixels]
    return len(constants) == 1 and list(constants[0].shape or ()) == [4]


def _has_plain_encoder(anatomy: Anatomy, layers: list[Node]) -> bool:
    """Whether the queries are the best cells of an encoder that has no deformable attention."""
    for node in layers:
        if node.op == "TopK" and all(earlier.op != "GridSample" for earlier in anatomy.ancestors(node.inputs)):
            return True
    return False


def _cuts_patches(anatomy: Anatomy) -> bool:
    """Whether the backbone is a vision transformer."""
    convolutions = [node for node in anatomy.learned if node.op == "Conv"]
    return any(min(node.attrs.get("strides", [1])) >= _LEAST_PATCH for node in convolutions)


def _refines_by_bins(anatomy: Anatomy, layers: list[Node]) -> bool:
    """Whether a side of a box is the mean of a distribution: a softmax times fixed positions."""
    products = [node for node in layers if node.op in ("MatMul", "Gemm")]
    for node in products:
        weights, positions = node.inputs[:2]
        if positions.name not in anatomy.from_pixels and last_operator(weights, skipping=RESHAPING) == "Softmax":
            return True
    return False
