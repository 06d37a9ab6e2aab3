"""A foreign file's own predictions, which the export is checked against."""

import numpy as np

from pipeline.export.foreign.file import ForeignFile
from pipeline.export.foreign.identification import Identity
from pipeline.export.heads.tables import TableHead
from pipeline.graph.inference import open_session
from pipeline.graph.ops import OPSET, Ops, gs, to_model
from pipeline.spec import MAX_CANDIDATES


def own_predictions(file: ForeignFile, identity: Identity, images: np.ndarray) -> list[np.ndarray]:
    """Run the file's own graph, at its own batch size and opset, on images that are prepared in NumPy.

    Takes and returns what a `Reference` does.
    """
    head = identity.head
    raw = _run_in_whole_batches(file, head.tensors, identity.normalisation.apply(images))
    arrays = [array[: len(images)] for array in _decode(head, raw)]
    if head.keeps_pairs:
        return _best_pairs(arrays)
    return arrays


def _run_in_whole_batches(file: ForeignFile, names: list[str], images: np.ndarray) -> dict[str, np.ndarray]:
    """The named tensors for all images, and for the repeats that fill the last batch."""
    session = open_session(to_model(file.extract(names)))
    runs = []
    for start in range(0, len(images), file.batch):
        batch = images.take(range(start, start + file.batch), axis=0, mode="wrap")
        runs.append(session.run(None, file.feed(batch)))
    outputs = [np.concatenate(parts) for parts in zip(*runs, strict=True)]
    return dict(zip(names, outputs, strict=True))


def _decode(head: TableHead, raw: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Decode every anchor of the raw tensors."""
    inputs = [gs.Variable(name, np.float32) for name in raw]
    graph = gs.Graph(inputs=inputs, outputs=inputs, opset=OPSET)
    ops = Ops(graph)
    graph.outputs = [ops("Identity", tensor) for tensor in head.everything(ops)]
    for output in graph.outputs:
        output.dtype = np.float32
    return list(open_session(to_model(graph)).run(None, raw))


def _best_pairs(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Make a row of each of the best pairs of anchor and class, which is what an end-to-end head predicts."""
    boxes, scores, *others = arrays
    batch, _, classes = scores.shape
    pair_scores = scores.reshape(batch, -1)
    # As many as can be candidates, and all that nearly tie with the last of those.
    lowest = np.sort(pair_scores, axis=1)[:, -MAX_CANDIDATES:][:, :1]
    count = (pair_scores >= 0.99 * lowest).sum(axis=1).max()
    best = np.argsort(-pair_scores, axis=1)[:, :count]
    anchors, class_ids = np.divmod(best, classes)

    rows = (np.arange(batch)[:, None], anchors)
    is_own_class = class_ids[..., None] == np.arange(classes)
    extras = [array[rows] for array in others[:1]]
    protos = others[1:]
    return [boxes[rows], scores[rows] * is_own_class, *extras, *protos]
