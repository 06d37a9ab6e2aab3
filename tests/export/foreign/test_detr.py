"""The DETR family, on tiny seeded networks that have each member's layers and its exporter's outputs."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from pipeline import Detector
from pipeline.classes import coco_category_ids
from pipeline.spec import Canvas
from tests import seeded
from tests.export.foreign.graphs import HEIGHT, WIDTH, Nas, adopted, corners, refusal, save
from tests.export.foreign.test_real_models import assert_close, detect

pytestmark = pytest.mark.filterwarnings("ignore")

QUERIES = 10
FEATURES = 16
BINS = 9
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def attend(attention, queries, memory):
    return queries + attention(queries, memory, memory, need_weights=False)[0]


class Detr(nn.Module):
    """Learned queries, boxes predicted outright, and a softmax whose last class means no object."""

    def __init__(self, columns=6):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.Tanh(), nn.Conv2d(8, FEATURES, 4, 4))
        self.encoder = nn.MultiheadAttention(FEATURES, 2, batch_first=True)
        self.decoder = nn.MultiheadAttention(FEATURES, 2, batch_first=True)
        self.queries = nn.Parameter(torch.randn(1, QUERIES, FEATURES))
        self.to_logits = nn.Linear(FEATURES, columns)
        self.to_boxes = nn.Sequential(nn.Linear(FEATURES, 8), nn.ReLU(), nn.Linear(8, 4))

    def encode(self, x):
        cells = self.stem(x).flatten(2).transpose(1, 2)
        return attend(self.encoder, cells, cells)

    def decode(self, memory):
        return attend(self.decoder, self.queries.expand(memory.shape[0], -1, -1), memory)

    def heads(self, hidden):
        return self.to_logits(hidden), self.to_boxes(hidden).sigmoid()

    def forward(self, x):
        return self.heads(self.decode(self.encode(x)))

    def predict(self, x):
        logits, boxes = self((x - MEAN) / STD)
        scores = logits.softmax(2)
        scores[..., -1] = 0
        return in_pixels(boxes, x), scores


class RtDetr(Detr):
    """The best cells are the queries. They sample the map around them, and shift their own boxes."""

    def __init__(self, columns=6):
        super().__init__(columns)
        self.to_proposals = nn.Linear(FEATURES, 4)

    def select(self, x):
        memory = self.encode(x)
        best = self.to_logits(memory).amax(2).topk(QUERIES).indices
        queries = memory.gather(1, best[..., None].expand(-1, -1, FEATURES))
        proposals = self.to_proposals(queries)
        heads = memory.transpose(1, 2).reshape(-1, FEATURES // 2, HEIGHT // 8, WIDTH // 8)
        points = proposals.tanh().view(-1, QUERIES, 2, 1, 2).transpose(1, 2).flatten(0, 1)
        sampled = nn.functional.grid_sample(heads, points, align_corners=False)
        queries = queries + sampled.reshape(-1, FEATURES, QUERIES).transpose(1, 2)
        return attend(self.decoder, queries, queries), proposals

    def refine(self, hidden, proposals):
        return (self.to_boxes(hidden) + proposals).sigmoid()

    def forward(self, x):
        hidden, proposals = self.select(x)
        return torch.stack([self.to_logits(hidden)])[-1], self.refine(hidden, proposals)

    def predict(self, x):
        logits, boxes = self(x)
        return pairs(boxes, logits, x)

    def postprocessed(self, x, sizes):
        """What the authors' exporters yield: the classes, corners and scores of the best pairs."""
        logits, boxes = self(x)
        across, down, width, height = boxes.unbind(2)
        boxes = torch.stack([across - width / 2, down - height / 2, across + width / 2, down + height / 2], 2)
        boxes = boxes * sizes.repeat(1, 2)[:, None]
        scores, best = logits.sigmoid().flatten(1).topk(QUERIES)
        rows = best // logits.shape[2]
        return best - rows * logits.shape[2], boxes.gather(1, rows[..., None].repeat(1, 1, 4)), scores


class DFine(RtDetr):
    """Each side of a box is the mean of a distribution."""

    def __init__(self, columns=6):
        super().__init__(columns)
        self.to_bins = nn.Linear(FEATURES, 4 * BINS)

    def refine(self, hidden, proposals):
        sides = self.to_bins(hidden).reshape(-1, BINS).softmax(1) @ torch.linspace(0, 0.3, BINS)
        near, far = sides.reshape(-1, QUERIES, 4).chunk(2, 2)
        centre = proposals[..., :2].sigmoid()
        low = centre - near
        high = centre + far
        return torch.cat([(low + high) / 2, high - low], 2)


class RfDetr(RtDetr):
    """A vision transformer with a class token and windows, and boxes whose sizes are scaled."""

    def __init__(self, columns=6):
        super().__init__(columns)
        self.stem = nn.Conv2d(3, FEATURES, 8, 8)
        self.projections = nn.ModuleList(nn.Linear(FEATURES, FEATURES) for _ in range(3))

    def encode(self, x):
        cells = self.stem(x).flatten(2).transpose(1, 2)
        windows = cells.reshape(-1, cells.shape[1] // 4, FEATURES)
        tokens = torch.cat([self.queries[:, :1].expand(windows.shape[0], -1, -1), windows], 1)
        query, key, value = (layer(tokens).unflatten(2, (2, -1)).transpose(1, 2) for layer in self.projections)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return (tokens + mixed)[:, 1:].reshape(cells.shape)

    def refine(self, hidden, proposals):
        shift, growth = self.to_boxes(hidden).chunk(2, 2)
        centre, size = proposals.sigmoid().chunk(2, 2)
        return torch.cat([shift * size + centre, growth.exp() * size], 2)

    def forward(self, x):
        return super().forward(x)[::-1]

    def predict(self, x, mean=MEAN, std=STD):
        boxes, logits = self((x - mean) / std)
        return pairs(boxes, logits, x)


class ConditionalDetr(Detr):
    """Built like DETR but for its reference points, and scored by a sigmoid."""

    def forward(self, x):
        hidden = self.decode(self.encode(x))
        return self.to_logits(hidden), (self.to_boxes(hidden) + self.queries[..., :4]).sigmoid()


class DeimV2(DFine):
    """D-FINE's decoder on a vision transformer, which takes other input than D-FINE."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, FEATURES, 8, 8)


def in_pixels(boxes, images):
    height, width = images.shape[2:]
    return corners(boxes) * torch.tensor([width, height] * 2)


def pairs(boxes, logits, images):
    """A row for each pair of box and class."""
    columns = logits.shape[2]
    scores = (logits.sigmoid()[..., None] * torch.eye(columns)).flatten(1, 2)
    return in_pixels(boxes, images).repeat_interleave(columns, 1), scores


def rfdetr_notes(names, mean=0.5, std=0.25):
    return {"rfdetr_inference": json.dumps({"means": [mean] * 3, "stds": [std] * 3, "class_id_to_name": names})}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("make", "family"), [(Detr, "DETR"), (RtDetr, "RT-DETR"), (DFine, "D-FINE"), (RfDetr, "RF-DETR")]
)
@pytest.mark.parametrize(("batch", "columns"), [(1, 6), (2, 4)])  # four columns of logits have the shape of boxes
def test_a_family_is_recognised_and_runs_at_any_batch_size_without_nms(path, make, family, batch, columns):
    model = make(columns)
    exported, spec = adopted(save(model, path, batch=batch, opset=17), model.predict)
    assert (spec.family, spec.canvas) == (family, Canvas(HEIGHT, WIDTH, resize="stretch"))
    assert spec.end_to_end
    assert spec.fixed_batch is None
    assert {node.domain for node in exported.graph.node} == {""}  # TensorRT reads none of ONNX Runtime's own operators


@pytest.mark.parametrize(("make", "family"), [(RtDetr, "RT-DETR"), (DFine, "D-FINE")])
def test_the_authors_postprocessing_is_cut_off(path, make, family):
    model = make()
    inputs = torch.rand(1, 3, HEIGHT, WIDTH), torch.tensor([[WIDTH, HEIGHT]])
    axes = {"images": {0: "N"}, "sizes": {0: "N"}}
    save(model, path, *inputs, function=model.postprocessed, opset=16, input_names=list(axes), dynamic_axes=axes)
    _, spec = adopted(path, model.predict)
    assert (spec.family, spec.end_to_end, spec.fixed_batch) == (family, True, None)


@pytest.mark.gpu
def test_an_fp16_engine_gives_what_the_graph_gives(path, exported, built):
    model = exported(save(RfDetr(), path, opset=17))
    pictures = seeded.scenes(4, HEIGHT, WIDTH)
    assert_close(detect(built(model, "--batch", 4), pictures), detect(model, pictures), 0.35)


def test_detr_keeps_overlapping_boxes_each_under_its_best_class(path):
    model = Detr()
    adopted(save(model, path, opset=17), model.predict, "--conf", 0.1)
    image = np.random.default_rng(0).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
    with torch.no_grad():
        _, scores = model.predict(torch.from_numpy(image).flip(2).permute(2, 0, 1)[None] / 255)
    best = scores[0].amax(1).sort(descending=True).values
    with Detector(path.with_suffix(".e2e.onnx")) as detector:
        found = detector(image)
    assert (scores > 0.1).sum() > QUERIES
    np.testing.assert_allclose(found.confidence, best, atol=1e-5)


class MaskedDetr(Detr):
    """Takes `pixel_mask`, and attends only to the cells that it marks."""

    def forward(self, x, mask):
        maps = self.stem(x)
        padding = nn.functional.interpolate(mask[:, None].float(), maps.shape[2:]).flatten(1) == 0
        cells = maps.flatten(2).transpose(1, 2)
        weights = (self.queries @ cells.transpose(1, 2)).masked_fill(padding[:, None], -1e30).softmax(2)
        return self.heads(self.queries + weights @ cells)

    def predict(self, x, height=HEIGHT, width=WIDTH):
        """As `transformers` does for a picture of this size in a padded batch."""
        mask = torch.zeros(len(x), *x.shape[2:])
        mask[:, :height, :width] = 1
        logits, boxes = self((x - MEAN) / STD, mask)
        scores = logits.softmax(2)
        scores[..., -1] = 0
        return in_pixels(boxes, x[..., :height, :width]), scores

    def save(self, path, batch_axis=True, mask_sides=True):
        inputs = torch.rand(2, 3, HEIGHT, WIDTH), torch.ones(2, HEIGHT, WIDTH, dtype=torch.int64)
        batch = {0: "batch_size"} if batch_axis else {}
        axes = {
            "pixel_values": {**batch, 1: "num_channels", 2: "height", 3: "width"},
            "pixel_mask": {**batch, 1: "height", 2: "width"} if mask_sides else batch,
        }
        return save(self, path, *inputs, opset=17, input_names=list(axes), dynamic_axes=axes)


@pytest.mark.parametrize("mask_sides", [False, True])
def test_a_detr_with_a_pixel_mask_keeps_each_picture_s_shape(path, mask_sides):
    model = MaskedDetr()
    adopted(model.save(path, mask_sides=mask_sides), model.predict, "--imgsz", f"{HEIGHT}x{WIDTH}", "--conf", 0)
    sizes = [(HEIGHT, WIDTH), (HEIGHT, 41), (23, WIDTH), (HEIGHT, 8)]
    images = [np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]
    with Detector(path.with_suffix(".e2e.onnx"), batch=4) as detector:
        results = detector(images)
        assert np.isfinite(detector(np.full((9, 9, 3), 114, np.uint8)).xyxy).all()  # a picture that is all border
    for image, (height, width), found in zip(images, sizes, results, strict=True):
        canvas = torch.full((1, 3, HEIGHT, WIDTH), 114.0)
        canvas[0, :, :height, :width] = torch.from_numpy(image).flip(2).permute(2, 0, 1)
        with torch.no_grad():
            boxes, scores = model.predict(canvas / 255, height, width)
        best = scores[0].amax(1).sort(descending=True)
        np.testing.assert_allclose(found.confidence, best.values, atol=1e-5)
        np.testing.assert_allclose(found.xyxy, boxes[0, best.indices].numpy().clip(0, [width, height] * 2), atol=1e-2)


@pytest.mark.parametrize(
    ("batch_axis", "flags", "canvas"),
    [
        (True, [], Canvas(1066, 1066, resize="top-left")),
        (True, ["--resize", "stretch"], Canvas(800, 800, resize="stretch")),
        (False, [], Canvas(800, 800, resize="stretch")),
    ],
)
def test_the_canvas_of_a_detr_that_takes_any_size(path, batch_axis, flags, canvas):
    model = MaskedDetr()
    predict = partial(model.predict, height=canvas.height, width=canvas.width)
    _, spec = adopted(model.save(path, batch_axis), predict, *flags)
    assert (spec.canvas, spec.fixed_batch) == (canvas, None)


def test_a_border_is_not_masked_for_boxes_that_the_file_has_scaled(path, capsys):
    class InPixels(MaskedDetr):
        def forward(self, x, mask):
            logits, boxes = super().forward(x, mask)
            return logits, boxes * torch.tensor([WIDTH, HEIGHT] * 2)

    flags = ["--head", "detr", "--imgsz", f"{HEIGHT}x{WIDTH}"]
    assert "Add --resize stretch" in refusal(capsys, InPixels().save(path), *flags)
    adopted(path, MaskedDetr().predict, *flags, "--resize", "stretch")


@pytest.mark.parametrize(("make", "columns"), [(Detr, 92), (RfDetr, 91)])
def test_coco_names_follow_cocos_category_ids(path, make, columns):
    model = make(columns)
    _, spec = adopted(save(model, path, opset=17), model.predict, "--names", "coco")
    assert [spec.names[category] for category in (1, 18, 90)] == ["person", "dog", "toothbrush"]
    assert coco_category_ids(spec.names) == list(range(columns))


def test_rfdetr_notes_give_the_names_and_the_normalisation(path, capsys):
    model = RfDetr(columns=3)

    def predict(x):
        return model.predict(x, mean=0.5, std=0.25)

    save(model, path, opset=17, metadata={"rfdetr_inference": "{}"})
    assert "cannot read rfdetr_inference" in refusal(capsys, path)
    save(model, path, opset=17, metadata=rfdetr_notes({0: "cat", 1: "dog"}))
    assert adopted(path, predict)[1].names == ("cat", "dog", "unused2")
    assert adopted(path, predict, "--names", "Katze,Hund")[1].names == ("Katze", "Hund", "unused2")


@pytest.mark.parametrize("make", [ConditionalDetr, DeimV2])
def test_a_relative_that_is_read_otherwise_is_not_guessed(path, capsys, make):
    model = make()
    save(model, path, opset=17)
    assert "--head detr or --head rtdetr or --head dfine or --head rfdetr" in refusal(capsys, path)

    def predict(x):
        logits, boxes = model((x - MEAN) / STD)
        return pairs(boxes, logits, x)

    assert adopted(path, predict, "--head", "rfdetr")[1].end_to_end


def test_the_boxes_of_a_model_with_masks_can_be_taken_by_name(path, capsys):
    model = RfDetr()
    model.to_masks = nn.Conv2d(QUERIES, QUERIES, 1)

    def with_masks(x):
        boxes, logits = model(x)
        return boxes, logits, model.to_masks(model.select(x)[0].unflatten(2, (4, 4)))

    save(model, path, function=with_masks, opset=17, output_names=["dets", "labels", "masks"])
    assert "--outputs" in refusal(capsys, path)
    assert adopted(path, model.predict, "--outputs", "dets,labels")[1].family == "RF-DETR"


def test_bins_that_end_in_a_matrix_product_are_no_attention(path):
    model = Nas()

    def with_product(x):
        bins, logits = (table.transpose(1, 2) for table in model.planes(x))
        sides = (bins.unflatten(2, (4, 17)).softmax(3) @ torch.arange(17.0)[:, None]).flatten(2)
        return torch.cat([sides[..., :2], sides[..., :2] + sides[..., 2:]], 2), logits.sigmoid()

    assert adopted(save(model, path, function=with_product), with_product)[1].family == "YOLO-NAS"


def test_a_family_that_the_file_contradicts_is_refused(path, capsys):
    assert "built like rtdetr" in refusal(capsys, save(RtDetr(), path, opset=17), "--head", "detr")
