"""The forms in which a graph is given to TensorRT: the fastest first, and safer ones for when that goes wrong."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx

from pipeline.build.precision import PinnedTensors, half_and_exact, is_quantized, to_half
from pipeline.build.rewrites import for_fp16, for_many_candidates
from pipeline.gpu import trt
from pipeline.graph.ops import to_graph, to_model
from pipeline.spec import Precision, Spec


@dataclass(frozen=True)
class Form:
    """The precautions that a build takes. By default there are none."""

    no_rewrites: bool = False
    exact_attention: bool = False
    float_scales: bool = False
    weak_typing: bool = False
    runtime_tail: bool = False

    def __str__(self) -> str:
        return ", ".join(words for name, words in _PRECAUTIONS.items() if getattr(self, name)) or "default"

    def applied_to(self, spec: Spec | None) -> Spec | None:
        """The description of an engine in this form."""
        if spec and self.runtime_tail:
            return replace(spec, tail="runtime")
        return spec


# In the order in which they are tried.
_PRECAUTIONS = {
    "no_rewrites": "without the rewrites for speed",
    "exact_attention": "with normalisation and attention in FP32",
    "float_scales": "with FP32 around the INT8 layers",
    "weak_typing": "with weak typing",
    "runtime_tail": "with the thresholds and NMS outside the engine",
}


class FormedGraph(NamedTuple):
    """A graph without its tail, and what the builder must be told about its types."""

    model: onnx.ModelProto
    weakly_typed: bool
    pins: PinnedTensors | None = None  # for weakly typed FP16
    allow_int8: bool = False  # for weakly typed INT8


def formed_graph(model: onnx.ModelProto, spec: Spec | None, precision: Precision, form: Form) -> FormedGraph:
    """Rewrite a graph and give it its precision. With a `spec`, it must end at the candidates."""
    weakly_typed = not trt.strongly_typed() or (form.weak_typing and trt.can_type_weakly())
    if precision == "fp32":
        return FormedGraph(model, weakly_typed)

    if spec and form.no_rewrites:
        model = to_model(to_graph(model))  # as the rewrites leave a graph to which none applies
    elif spec:
        if precision == "fp16":
            model = for_fp16(model)
        model = for_many_candidates(model)

    if is_quantized(model) and (weakly_typed or form.float_scales):
        return FormedGraph(model, weakly_typed, allow_int8=weakly_typed)
    if weakly_typed:
        pins = half_and_exact(model, form.exact_attention)
        return FormedGraph(model, weakly_typed, pins if spec else pins._replace(half=set()))
    return FormedGraph(to_half(model, form.exact_attention), weakly_typed)


def forms_to_try(model: onnx.ModelProto, spec: Spec | None, precision: Precision) -> Iterator[Form]:
    """The default form, then each time one more precaution. One that would change nothing is left out."""
    form = Form()
    yield form
    graph = formed_graph(model, spec, precision, form)
    for precaution in _PRECAUTIONS:
        safer = replace(form, **{precaution: True})
        safer_graph = formed_graph(model, spec, precision, safer)
        if safer_graph != graph or safer.applied_to(spec) != form.applied_to(spec):
            form = safer
            graph = safer_graph
            yield form
