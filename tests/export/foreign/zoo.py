"""Real architectures with seeded weights, and the comparison of detections with their libraries' own."""

import numpy as np
import torch
from torch import nn

from pipeline.export.check import probe_pictures
from tests.support import photos

SSD_FLAGS = ("--head", "ssd", "--mean", 0.5, "--std", 0.5)
# torchvision may report a box under two classes, and the export never does. Above 0.5 there is only one.
SSD_LIMITS = ("--conf", 0.5, "--iou", 0.65, "--max-det", 300)


def pictures(size, count=2):
    """Generated pictures at the size of the canvas, so that no library's resizing comes into it.

    Returns them as HWC BGR arrays, and as one NCHW RGB tensor from 0 to 1.
    """
    levels = (probe_pictures(count, size, size) * 255).astype(np.uint8)
    return _in_both_forms(list(levels.transpose(0, 2, 3, 1).copy()))


def resized_photos(size, count):
    """The same of photos, for trained models."""
    import cv2

    return _in_both_forms([cv2.resize(cv2.imread(str(path)), (size, size)) for path in photos(count)])


def _in_both_forms(arrays):
    rgb = np.stack(arrays)[..., ::-1].transpose(0, 3, 1, 2)
    return arrays, torch.from_numpy(rgb.copy()) / 255


def settle(model, run):
    """Give the batch norms the statistics of real input. Without them a seeded network's signal dies out."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.constant_(layer.weight, 0.3)  # near enough to linear that FP16's rounding does not grow
            nn.init.constant_(layer.bias, 0.5)
    with torch.no_grad():
        model.train()
        run()
    return model.eval()


def ssdlite(size=320):
    """torchvision's SSDlite with the background and three classes."""
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    torch.manual_seed(0)
    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=4, score_thresh=0.5, nms_thresh=0.65)
    model.transform.fixed_size = size, size
    images = pictures(size, 4)[1] * 2 - 1
    settle(model, lambda: ssd_head(model, images))
    with torch.no_grad():
        offsets, logits = ssd_head(model, images)
        for branch, spread in ((model.head.regression_head, offsets), (model.head.classification_head, logits)):
            for level in branch.module_list:
                level[1].weight /= spread.std()
        for level in model.head.classification_head.module_list:
            level[1].bias[::4] += 3.1  # few anchors beat the background
    return model


def ssd_head(model, x):
    outputs = model.head(list(model.backbone(x).values()))
    return outputs["bbox_regression"], outputs["cls_logits"]


def ssd_anchors(model, size):
    from torchvision.models.detection.image_list import ImageList

    x = torch.zeros(1, 3, size, size)
    with torch.no_grad():
        return model.anchor_generator(ImageList(x, [(size, size)]), list(model.backbone(x).values()))[0].numpy()


def assert_same(found, boxes, scores, classes, pixels=0.1, tolerance=1e-3):
    """`found` has each of these detections, and no other."""
    assert len(found) == len(boxes) > 3
    for box, score, label in zip(np.asarray(boxes), np.asarray(scores), np.asarray(classes), strict=True):
        near = (found.class_id == label) & (abs(found.confidence - score) < tolerance)
        assert (near & (abs(found.xyxy - box).max(axis=1) < pixels)).any(), (box, score, label)
