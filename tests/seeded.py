"""Checkpoints with seeded weights, for layouts of which no trained one is at hand."""

import pickle
import zlib
from functools import partial
from types import SimpleNamespace

import torch
from torch import nn

from pipeline.export.check import probe_pictures
from pipeline.export.checkpoints import classic, modern
from pipeline.export.checkpoints.classic import layers

SIZE = 128  # what the checkpoints say they were trained at


def import_ultralytics():
    """Import the package as `export` does, with its network features off."""
    modern.layer_class("ultralytics.nn.tasks.DetectionModel")


def ultralytics_model(layout, classes=3, channels=3, **overrides):
    """A model from one of Ultralytics' YAML files, whose outputs depend on its input."""
    import_ultralytics()
    from ultralytics.nn import tasks
    from ultralytics.nn.modules import Conv

    config = tasks.yaml_model_load(f"{layout}.yaml") | overrides
    kinds = {"seg": "SegmentationModel", "pose": "PoseModel", "obb": "OBBModel", "rtdetr": "RTDETRDetectionModel"}
    kind = next((name for word, name in kinds.items() if word in layout), "DetectionModel")
    torch.manual_seed(0)
    activation = Conv.default_act
    model = getattr(tasks, kind)(config, ch=channels, nc=classes, verbose=False)
    Conv.default_act = activation  # a layout's own activation would stick to all later models
    model.names = {index: f"thing{index}" for index in range(classes)}
    model.task = tasks.guess_model_task(model) or "detect"
    _enliven(model, channels=channels)
    return model.eval()


@torch.no_grad()
def _enliven(model, class_logit=-2.5, other_output=1.5, channels=3):
    """Fresh weights let the signal die, so that every anchor says the same. Scale the layers to real activations."""
    hooks = []
    for name, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.uniform_(0.7, 1.0)
            layer.bias.normal_(1.0, 0.2)  # near the activation's straight part, or deep networks turn chaotic
        elif isinstance(layer, nn.Linear):
            layer.weight.add_(torch.randn_like(layer.weight) * 0.01)
        elif isinstance(layer, nn.Conv2d) and layer.bias is not None and name.startswith(f"model.{model.model[-1].i}."):
            hooks.append(
                layer.register_forward_hook(partial(_standardise, class_logit if "cv3" in name else other_output))
            )
    model.train()(torch.from_numpy(probe_pictures(8, SIZE, SIZE)[:, :channels]))
    for hook in hooks:
        hook.remove()


def _standardise(mean, conv, _, output):
    spread = output.std((0, 2, 3))
    conv.weight.div_(spread.view(-1, 1, 1, 1))
    conv.bias.sub_(output.mean((0, 2, 3))).div_(spread).add_(mean)


def ultralytics_checkpoint(folder, layout, classes=3, channels=3, **overrides):
    """The path of `ultralytics_model`, saved in half precision as its trainer does."""
    kind = "grey" if channels == 1 else "seeded"
    changes = f"-{zlib.crc32(repr(overrides).encode()):08x}" if overrides else ""
    path = folder / f"{layout}-{kind}{classes}{changes}.pt"
    if path.exists():  # saving again gives other bytes, which would outdate its exports
        return path
    model = ultralytics_model(layout, classes, channels, **overrides).half()
    torch.save({"model": model, "ema": None, "train_args": {"imgsz": SIZE, "task": model.task}}, path)
    return path


def with_angles(folder, trained):
    """An OBB checkpoint that finds real objects: a trained YOLOv8n, and a seeded branch for their angles."""
    model = ultralytics_model("yolov8n-obb", 80)
    model.load_state_dict(torch.load(trained, weights_only=False)["model"].float().state_dict(), strict=False)
    with torch.no_grad():
        for branch in model.model[-1].cv4:
            branch[-1].weight.mul_(0.2)
    path = folder / "angles.pt"
    torch.save({"model": model.half(), "train_args": {"imgsz": 640, "task": "obb"}}, path)
    return path


class Call:
    """Pickles as a call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call

    def __call__(self):
        raise AssertionError("only pickle may take this for a function")


def save_classic(content, path, **options):
    """torch.save, with our layers under the names that YOLOv5 and YOLOv7 give theirs."""
    names = {layer: name.rpartition(".") for name, layer in classic.LAYERS.items()}

    class Pickler(pickle._Pickler):
        def save_global(self, value, name=None):
            if value not in names:
                return super().save_global(value, name)
            return self.write(pickle.GLOBAL + f"{names[value][0]}\n{names[value][2]}\n".encode())

    torch.save(content, path, pickle_module=SimpleNamespace(__name__="pickle", Pickler=Pickler), **options)
    return path


def classic_model(classes=2):
    """A two-level YOLOv5 of a few thousand weights, which exports in a moment."""
    torch.manual_seed(0)
    anchors = torch.tensor([[[10.0, 14], [24, 16]], [[30, 60], [70, 40]]])
    stem = [(-1, layers.Conv(inputs, 8, 3, 2)) for inputs in (3, 8, 8)]
    body = [(-1, layers.C3(8, 8)), (-1, layers.Conv(8, 16, 3, 2)), (-1, layers.SPPF(16, 16))]
    neck = [(-1, nn.Upsample(scale_factor=2.0)), ([-1, 3], layers.Concat()), (-1, layers.Conv(24, 8))]
    head = [8, 5], layers.Detect(classes, anchors, [8, 16], [8, 16])
    model = layers.Model([*stem, *body, *neck, head], [f"thing{index}" for index in range(classes)])
    _enliven(model, class_logit=0, other_output=-0.5)
    return model.eval()


def classic_checkpoint(folder, classes=2):
    return save_classic({"model": classic_model(classes), "opt": {"imgsz": SIZE}}, folder / f"small{classes}.pt")


def scenes(count=3, height=3 * SIZE // 2, width=2 * SIZE):
    """BGR pictures of the kind that the seeded weights were scaled to."""
    return list((probe_pictures(count, height, width) * 255).astype("uint8").transpose(0, 2, 3, 1).copy())
