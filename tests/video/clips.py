"""Small videos whose content and timing are known, made without the package's help."""

from contextlib import closing
from fractions import Fraction

import av
import cv2
import numpy as np
from PIL import Image

from pipeline.results import Failure
from pipeline.video import CameraLost
from pipeline.video.feed import open_feeds

MATRICES = {"601": (6, 0.299, 0.114), "709": (1, 0.2126, 0.0722), "2020": (9, 0.2627, 0.0593)}
NTSC = Fraction(30000, 1001)


def numbered(index, width=320, height=240):
    """A picture whose top band spells its index in binary, over a texture that moves and so costs bytes."""
    texture = np.random.default_rng(0).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    image = np.roll(cv2.resize(texture, (width, height)), 3 * index, axis=1)
    image[: height // 4] = 255 * ((index >> (np.arange(width) * 8 // width)) & 1)[:, None]
    return image


def number_in(image):
    height, width = image.shape[:2]
    return sum(int(image[height // 8, (2 * bit + 1) * width // 16].mean() > 128) << bit for bit in range(8))


def to_yuv(image, matrix, full, bits):
    """BGR as stacked 4:2:0 planes, by the formulas of ITU-T H.273."""
    _, kr, kb = MATRICES[matrix]
    blue, green, red = image.transpose(2, 0, 1) / 255
    luma = kr * red + kb * blue + (1 - kr - kb) * green
    chroma = [(blue - luma) / (2 - 2 * kb), (red - luma) / (2 - 2 * kr)]
    chroma = [cv2.resize(plane, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) for plane in chroma]
    planes = [luma * 255 if full else 16 + luma * 219, *(128 + plane * (255 if full else 224) for plane in chroma)]
    samples = np.concatenate([plane.ravel() for plane in planes]) * (1 << bits - 8)
    return samples.round().clip(0, (1 << bits) - 1).astype(np.uint8 if bits == 8 else np.uint16)


def write(
    path, images=30, *, rate=NTSC, times=None, codec="libx264", matrix="601", full=False, tagged=True, bits=8,
    turn=None, options=None, container=None, pixels=None, pixel_aspect=None, muxer=None,
):  # fmt: skip
    """Encode BGR images, or that many numbered ones. `times` are in seconds; `turn` is degrees and a mirror flag."""
    images = [numbered(index) for index in range(images)] if isinstance(images, int) else images
    height, width = images[0].shape[:2]
    tick = 1 / Fraction(rate) if times is None else Fraction(1, 1000)
    x264 = {"preset": "veryfast", "g": "12", "bf": "2", "x264-params": "b-adapt=0:scenecut=0"}
    defaults = {"libx264": x264, "libx265": {"preset": "ultrafast", "x265-params": "log-level=none"}}
    with av.open(str(path), "w", muxer, container_options=container or {}) as output:
        stream = output.add_stream(codec, rate, {**defaults.get(codec, {}), **(options or {})})
        stream.codec_context.width = width
        stream.codec_context.height = height
        stream.codec_context.pix_fmt = pixels or ("yuv420p" if bits == 8 else "yuv420p10le")
        stream.codec_context.time_base = tick
        if tagged:
            stream.codec_context.colorspace, stream.codec_context.color_range = MATRICES[matrix][0], 1 + full
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        if turn:
            stream.set_display_rotation(*turn)
        for index, image in enumerate(images):
            if pixels:
                frame = av.VideoFrame.from_ndarray(image, format="bgr24")
            else:
                frame = av.VideoFrame(width, height, stream.codec_context.pix_fmt)
                samples = np.split(to_yuv(image, matrix, full, bits), [width * height, width * height * 5 // 4])
                for plane, values in zip(frame.planes, samples, strict=True):
                    rows = np.frombuffer(plane, values.dtype).reshape(plane.height, -1)
                    rows[:, : plane.width] = values.reshape(plane.height, -1)
            frame.pts, frame.time_base = index if times is None else round(times[index] * 1000), tick
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return str(path)


def animation(path, count):
    """An animated image at 25 fps, or a TIFF, of numbered pictures."""
    first, *others = (Image.fromarray(numbered(index)[..., ::-1]) for index in range(count))
    first.save(path, save_all=True, append_images=others, duration=40)
    return str(path)


def cut(path, packet=20):
    """End the file in the middle of one of its packets."""
    with av.open(path) as source:
        chosen = [found for found in source.demux(video=0) if found.size][packet]
    with open(path, "r+b") as file:  # noqa: PTH123
        file.truncate(chosen.pos + chosen.size // 2)
    return path


def read(*sources, batch=4, stride=1, keep_frames=False, gpu=None, seen=None):
    """The frames themselves, as the detector would get them, and failures. `seen` collects the batches."""

    def items(feed):
        for taken in feed.batches(batch):
            if seen is not None:
                seen.append(taken)
            yield from taken

    for feed in open_feeds(map(str, sources), stride=stride, keep_frames=keep_frames, gpu=gpu):
        with closing(feed):
            yield from feed.in_order(items(feed))


def until_lost(results, times=1):
    """The results up to and with the record of the camera's `times`-th loss."""
    taken = []
    with closing(results):
        while sum(isinstance(result, CameraLost) for result in taken) < times:
            taken.append(next(results))
    return taken


def split(results):
    """The frames, and the error that follows them, if any."""
    results = list(results)
    error = results.pop().error if isinstance(results[-1], Failure) else None
    assert not any(isinstance(result, Failure) for result in results)
    return results, error


def stamps(results):
    frames, error = split(results)
    return [(frame.number, frame.time) for frame in frames], error


def awkward(folder):
    """Videos with every kind of timing: name -> (path, the numbers in its pictures, their times)."""
    steady = [float(index / NTSC) for index in range(30)]
    uneven = np.cumsum([0, *np.random.default_rng(1).integers(10, 200, 29)]) / 1000
    made = {name: (write(folder / name), range(30), steady) for name in ("a.mp4", "a.mkv", "a.ts", "a.avi", "a.h264")}
    made["variable"] = (write(folder / "variable.mp4", times=uneven), range(30), uneven)
    made["late start"] = (write(folder / "late.mkv", times=uneven + 7), range(30), uneven)
    # Negative stamps become an edit list that hides those frames, as trimming on a phone does.
    made["edit list"] = (
        write(folder / "edit.mp4", rate=25, times=np.arange(-5, 25) / 25),
        range(5, 30),
        np.arange(25) / 25,
    )
    (folder / "joined.ts").write_bytes((folder / "a.ts").read_bytes() * 2)
    made["joined"] = (str(folder / "joined.ts"), [*range(30)] * 2, [float(index / NTSC) for index in range(60)])
    return made


def resized(folder):
    """A stream of 12 small frames and then 12 large ones."""
    parts = [
        write(folder / f"{width}.ts", [numbered(start + index, width, height) for index in range(12)])
        for start, width, height in ((0, 320, 240), (12, 480, 272))
    ]
    (folder / "resized.ts").write_bytes(b"".join((folder / part).read_bytes() for part in parts))
    return str(folder / "resized.ts")
