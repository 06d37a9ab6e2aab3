import pytest

from pipeline.errors import PipelineError
from pipeline.export.sizes import aligned, parse_size, smaller_canvases


@pytest.mark.parametrize(
    ("text", "size"),
    [("640", (640, 640)), ("384x640", (384, 640)), ("384X640", (384, 640)), (320, (320, 320)), ([64, 96], (64, 96))],
)
def test_parse(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "0", "-32", "640x", "1x2x3", "big", "64000", "640.5", 640.5, (1, 2, 3), True])
def test_parse_refuses(text):
    with pytest.raises(PipelineError, match="imgsz takes"):
        parse_size(text)


@pytest.mark.parametrize(
    ("size", "stride", "advice"),
    [
        ((650, 650), 32, "imgsz='640' or imgsz='672'."),
        ((1080, 1920), 64, "imgsz='1024x1920' or imgsz='1088x1920'."),
        ((8, 8), 32, "Use imgsz='32'."),
    ],
)
def test_unaligned_sizes_name_the_nearest(size, stride, advice):
    with pytest.raises(PipelineError, match=advice):
        aligned(size, stride)


def test_smaller_canvases():
    assert smaller_canvases((640, 640), 32) == ((480, 640), (640, 480), (384, 640), (640, 384))
    assert smaller_canvases((640, 640), 64) == ((512, 640), (640, 512), (384, 640), (640, 384))
    assert smaller_canvases((128, 128), 32) == ((96, 128), (128, 96))
    assert smaller_canvases((64, 64), 32) == ()
