"""Checkpoints with seeded weights, for layouts of which no trained one is at hand."""

import torch
from torch import nn

from pipeline.export.check import probe_pictures
from pipeline.export.checkpoints import modern

SIZE = 128  # what the checkpoints say they were trained at


def ultralytics_model(layout, classes=3, **overrides):
    """A model from one of Ultralytics' YAML files, narrowed if it has a scale, whose outputs depend on its input."""
    modern.layer_class("ultralytics.nn.tasks.DetectionModel")  # imports the package with its network features off
    from ultralytics.nn import tasks
    from ultralytics.nn.modules import Conv

    config = tasks.yaml_model_load(f"{layout}.yaml") | overrides
    kinds = {"seg": "SegmentationModel", "pose": "PoseModel", "obb": "OBBModel", "rtdetr": "RTDETRDetectionModel"}
    kind = next((name for word, name in kinds.items() if word in layout), "DetectionModel")
    torch.manual_seed(0)
    activation = Conv.default_act
    model = getattr(tasks, kind)(config, nc=classes, verbose=False)
    Conv.default_act = activation  # a layout's own activation would stick to all later models
    model.names = {index: f"thing{index}" for index in range(classes)}
    _enliven(model)
    return model.eval()


@torch.no_grad()
def _enliven(model):
    """Fresh weights let the signal die, so that every anchor says the same. Scale the layers to real activations."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.uniform_(0.3, 0.6)
            layer.bias.normal_(0, 0.2)
        elif isinstance(layer, nn.Linear):
            layer.weight.add_(torch.randn_like(layer.weight) * 0.01)
        elif isinstance(layer, nn.Conv2d) and layer.bias is not None and name.startswith(f"model.{model.model[-1].i}."):
            layer.weight.mul_(6)
            if "cv3" in name:
                layer.bias.fill_(-2.5)
    model.train()(torch.from_numpy(probe_pictures(4, 2 * SIZE, 2 * SIZE)))


def ultralytics_checkpoint(folder, layout, classes=3, **overrides):
    """The path of `ultralytics_model`, saved in half precision as its trainer does."""
    path = folder / f"{layout}-seeded{classes}.pt"
    model = ultralytics_model(layout, classes, **overrides).half()
    torch.save({"model": model, "ema": None, "train_args": {"imgsz": SIZE}}, path)
    return path
