"""nvJPEG's encoder, which runs as CUDA kernels and takes one image in each call."""

import struct
from collections.abc import Iterator, Sequence
from ctypes import byref, c_size_t, c_void_p

from pipeline.gpu.cuda import Stream
from pipeline.gpu.memory import PinnedBuffer, at_least
from pipeline.gpu.nvjpeg import RGB_INTERLEAVED, Codec, check, library
from pipeline.images.pictures import DeviceImage

_CHROMA_420 = 2
_IMAGE = struct.Struct("Q24xQ24x")  # nvjpegImage_t with one plane: its address and pitch
_HEADER_BYTES = 4096  # ample
# So many images are encoded between two waits for the GPU. Each needs working memory in proportion to its size.
_IMAGES_AT_ONCE = 8
_PIXELS_AT_ONCE = 3 << 20


class Encoder:
    """Encodes baseline 4:2:0 JPEGs on `stream`. For one thread at a time, with the GPU's CUDA context current."""

    def __init__(self, codec: Codec, stream: Stream, quality: int) -> None:
        self._codec = codec
        self._stream = stream
        self._stream_handle = c_void_p(int(stream.handle))
        self._file: PinnedBuffer | None = None
        self._states = [self._create("State") for _ in range(_IMAGES_AT_ONCE)]
        self._parameters = self._create("Params")
        check(library().nvjpegEncoderParamsSetQuality(self._parameters, quality, self._stream_handle))
        check(library().nvjpegEncoderParamsSetSamplingFactors(self._parameters, _CHROMA_420, self._stream_handle))

    def _create(self, kind: str) -> c_void_p:
        handle = c_void_p()
        check(getattr(library(), f"nvjpegEncoder{kind}Create")(self._codec.handle, byref(handle), self._stream_handle))
        destroy = getattr(library(), f"nvjpegEncoder{kind}Destroy")
        # The finalizer holds the codec, which must outlive what was made from it.
        self._codec.gpu.on_release(self, lambda own, _: destroy(own), handle, self._codec)
        return handle

    def encode(self, images: Sequence[DeviceImage]) -> list[bytes]:
        """The files for images of interleaved RGB. Raises `InternalError` or `OutOfMemoryError` if nvJPEG fails."""
        files: list[bytes] = []
        for group in _groups(images):
            try:
                for state, image in zip(self._states, group, strict=False):
                    self._start(state, image)
            finally:
                self._stream.synchronize(spin=False)
            files += map(self._retrieve, self._states, group)
        return files

    def _start(self, state: c_void_p, image: DeviceImage) -> None:
        handles = (self._codec.handle, state, self._parameters)
        source = (_IMAGE.pack(image.pointer, image.row_stride), RGB_INTERLEAVED, image.width, image.height)
        check(library().nvjpegEncodeImage(*handles, *source, self._stream_handle))

    def _retrieve(self, state: c_void_p, image: DeviceImage) -> bytes:
        room = 3 * image.width * image.height + _HEADER_BYTES
        file = self._file = at_least(self._codec.gpu, self._file, room, PinnedBuffer)
        length = c_size_t(file.size)
        target = (c_void_p(file.host_pointer), byref(length))
        check(library().nvjpegEncodeRetrieveBitstream(self._codec.handle, state, *target, self._stream_handle))
        self._stream.synchronize()
        return bytes(file.host.data[: length.value])


def _groups(images: Sequence[DeviceImage]) -> Iterator[list[DeviceImage]]:
    """Runs of images to encode at once. A large one goes alone, so that only the first state grows."""
    group: list[DeviceImage] = []
    pixels = 0
    for image in images:
        pixels += image.width * image.height
        if group and (pixels > _PIXELS_AT_ONCE or len(group) == _IMAGES_AT_ONCE):
            yield group
            group = []
            pixels = image.width * image.height
        group.append(image)
    if group:
        yield group
