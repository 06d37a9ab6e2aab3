"""`serve`: answer HTTP requests with the objects in their images."""

import argparse
import os
import warnings

from pipeline.cli.arguments import (
    add_batch_and_decoder_arguments,
    add_bit_depth_argument,
    add_device_argument,
    add_model_argument,
    add_threshold_arguments,
    add_tile_arguments,
    positive,
)
from pipeline.serve.options import HOST, KEY_VARIABLE, PORT, Limits

EXAMPLES = {
    f"serve your model at http://localhost:{PORT}": "--model best.pt",
    f"serve other machines from the second GPU, with a key in {KEY_VARIABLE}": "--host 0.0.0.0 --device 1",
}

_DETECTOR_OPTIONS = ("conf", "iou", "max_det", "agnostic", "classes", "bit_depth", "device", "batch", "decoder")
_TILE_OPTIONS = ("tile", "tile_overlap")


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)

    add = parser.add_argument_group("address").add_argument
    add("--host", default=HOST, help=f"any but loopback needs a key in {KEY_VARIABLE} (default: %(default)s)")
    add("--port", type=int, default=PORT, help="0 takes a free one (default: %(default)s)")
    allow = "on loopback, also accept this name in Host and Origin headers, as from a proxy; may be repeated"
    add("--allow-host", action="append", default=[], metavar="NAME", help=allow)

    add = parser.add_argument_group("limits").add_argument
    for name, kind, explanation in (
        ("max-megabytes", float, "the largest body"),
        ("max-megapixels", float, "the largest picture"),
        ("max-queue", positive, "the most images accepted and not yet answered"),
        ("upload-seconds", float, "the time that a client has to send its body"),
    ):
        default = getattr(Limits, name.replace("-", "_"))
        add(f"--{name}", type=kind, default=default, metavar="N", help=f"{explanation} (default: {default})")

    add_threshold_arguments(parser)

    images = parser.add_argument_group("input")
    add_tile_arguments(images)
    add_bit_depth_argument(images)

    hardware = parser.add_argument_group("hardware")
    add_device_argument(hardware)
    add_batch_and_decoder_arguments(hardware)


def run(args: argparse.Namespace) -> int:
    limits = Limits(args.max_megabytes, args.max_megapixels, args.max_queue, args.upload_seconds)
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # a damaged image is for its client to hear of
    warnings.filterwarnings("ignore", module=r"PIL\.")
    from pipeline.models.devices import parse_device
    from pipeline.models.discover import model_for
    from pipeline.serve import serve

    model = model_for("detect", args.model, parse_device(args.device))
    options = {name: getattr(args, name) for name in (*_DETECTOR_OPTIONS, *_TILE_OPTIONS)}
    serve(model, host=args.host, port=args.port, allow_host=args.allow_host, limits=limits, **options)
    return 0
