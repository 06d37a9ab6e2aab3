"""Watch RTSP cameras on loopback with `detect --track`, and print a line of JSON.

It gives the share of frames that were dropped, the time from a frame's sending to its record, `detect`'s memory, and
whether NVDEC was used. The time includes the one frame for which FFmpeg holds back each frame of RTSP. The figures
named `server_` show whether this program itself kept up.
With --cut-every, each camera goes away at random, by hanging up or by falling silent, and must come back.
"""

import argparse
import asyncio
import fcntl
import json
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import orjson
import psutil
import pynvml

from scripts.benchmarks import rtsp

LOOPBACK = "127.0.0.1"

_CLIP_FRAMES = 300
_SETTLING_SECONDS = 3.0  # of each connection, which the figures leave out: FFmpeg first collects frames to examine them
_OUTAGE_SECONDS = (0.5, 15.0)
_RETURN_SECONDS = 60.0  # the longest wait, at the end, for the cameras that are away
_BITS_PER_PIXEL = 2  # in a second: 4 Mbit/s at 1080p
_PIPE_BYTES = 1 << 20  # so that `detect` does not wait while this program sends frames
_FALLBACK_WARNING = "on the CPU, not on NVDEC: "


@dataclass
class Visit:
    """One connection that got frames. Times are on the monotonic clock."""

    sent: list[float] = field(default_factory=list)  # for each frame
    recorded: dict[int, float] = field(default_factory=dict)  # by the frame's index in `sent`


class Usage(NamedTuple):
    """At one moment. Where a container hides the GPU's processes, `gpu_mib` is that of all of GPU 0."""

    host_mib: int
    gpu_mib: int = 0
    nvdec_percent: int = 0


class Meter:
    """Measures a process with its children, and the GPU if there is one."""

    def __init__(self, process: psutil.Process) -> None:
        self.processes = [process, *process.children()]
        self._gpu = None
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._gpu = pynvml.nvmlDeviceGetHandleByIndex(0)

    def read(self) -> Usage:
        usage = Usage(sum(process.memory_info().rss for process in self.processes) >> 20)
        if self._gpu is not None:
            with suppress(pynvml.NVMLError):
                usage = usage._replace(gpu_mib=self._gpu_bytes() >> 20)
                usage = usage._replace(nvdec_percent=pynvml.nvmlDeviceGetDecoderUtilization(self._gpu)[0])
        return usage

    def _gpu_bytes(self) -> int:
        pids = {process.pid for process in self.processes}
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(self._gpu)
        own = sum(user.usedGpuMemory or 0 for user in users if user.pid in pids)
        return own or pynvml.nvmlDeviceGetMemoryInfo(self._gpu).used

    def cores(self) -> float:
        """How many were kept busy since the last call."""
        return sum(process.cpu_percent() for process in self.processes) / 100

    def has_loaded_nvdec(self) -> bool:
        readers = self.processes[1:] or self.processes
        return all("PyNvVideoCodec" in Path(f"/proc/{process.pid}/maps").read_text() for process in readers)


class Camera:
    """Plays pictures in a loop to whoever connects, and matches `detect`'s records with the frames that it sent."""

    def __init__(self, pictures: list[rtsp.Picture], fps: float, cut_every: float | None, seed: int) -> None:
        self.visits: list[Visit] = []
        self.cut_every = cut_every
        self.cuts = 0
        self.losses = 0  # as the records tell
        self.returns = 0
        self.return_delays: list[float] = []  # from the end of an outage to the next record
        self.worst_lateness = 0.0  # seconds by which a frame was sent after its time
        self._pictures = pictures
        self._fps = fps
        self._random = random.Random(seed)
        self._away_until = 0.0
        self._is_silent = False  # while it is away
        self._first_frame = 0  # the number that the records give the first frame of the current visit
        self._latest: dict[str, Any] = {}  # record of a frame

    @property
    def has_records(self) -> bool:
        return bool(self._latest)

    @property
    def is_watched(self) -> bool:
        return self.has_records and self.returns >= self.cuts

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            if time.monotonic() >= self._away_until:
                request = b""
                while not request.startswith(b"PLAY"):
                    request = await reader.readuntil(b"\r\n\r\n")
                    writer.write(rtsp.answer(request))
                await self._play(writer)
            if self._is_silent:
                await asyncio.sleep(self._away_until - time.monotonic())
        writer.close()

    async def _play(self, writer: asyncio.StreamWriter) -> None:
        visit = Visit()
        self.visits.append(visit)
        packetizer = rtsp.Packetizer(self._fps)
        start = time.monotonic()
        lasts = _SETTLING_SECONDS + self._random.expovariate(1) * (self.cut_every or 0)
        for index in count():
            if self.cut_every and index / self._fps > lasts:
                break
            await asyncio.sleep(start + index / self._fps - time.monotonic())
            visit.sent.append(time.monotonic())
            self.worst_lateness = max(self.worst_lateness, visit.sent[-1] - start - index / self._fps)
            writer.write(packetizer.pack(self._pictures[index % len(self._pictures)]))
            await writer.drain()
        self.cuts += 1
        self._away_until = time.monotonic() + self._random.uniform(*_OUTAGE_SECONDS)
        self._is_silent = self._random.random() < 0.5

    def note(self, record: dict[str, Any]) -> None:
        """Take the next record of this camera."""
        now = time.monotonic()
        events = {event["event"]: event for event in record.get("events", ())}
        if "lost" in events:
            self.losses += 1
            unrecorded = round((events["lost"]["time"] - self._latest["time"]) * self._fps)
            self._first_frame = self._latest["frame"] + unrecorded + 1
            return
        if "error" in record:
            raise RuntimeError(f"{record['source']}: {record['error']}")
        if "back" in events:
            self.returns += 1
            self.return_delays.append(now - self._away_until)
        self._latest = record
        self.visits[self.losses].recorded[record["frame"] - self._first_frame] = now


def encode(clip: Path, fps: int) -> list[rtsp.Picture]:
    """The start of a clip as a camera would send it: a keyframe each second, and no B-frames."""
    options = {"preset": "veryfast", "tune": "zerolatency", "g": str(fps)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "camera.h264"
        with av.open(str(clip)) as source, av.open(str(path), "w") as output:
            stream = output.add_stream("libx264", fps, options)
            stream.codec_context.width = source.streams.video[0].codec_context.width
            stream.codec_context.height = source.streams.video[0].codec_context.height
            stream.codec_context.bit_rate = _BITS_PER_PIXEL * stream.codec_context.width * stream.codec_context.height
            for frame in islice(source.decode(video=0), _CLIP_FRAMES):
                output.mux(stream.encode(av.VideoFrame.from_ndarray(frame.to_ndarray(format="bgr24"), format="bgr24")))
            output.mux(stream.encode())
        return rtsp.pictures_in(path)


async def watch(
    model: Path, cameras: list[Camera], seconds: float, warm_up: float = 0, jobs: int | None = None
) -> dict[str, Any]:
    """Run `detect` on the cameras for so long, and then until all are back.

    The time counts from `warm_up` seconds after each camera has had a record.
    """
    servers = [await asyncio.start_server(camera.serve, LOOPBACK, 0) for camera in cameras]
    urls = [f"rtsp://{LOOPBACK}:{server.sockets[0].getsockname()[1]}/" for server in servers]
    command = [sys.executable, "-m", "pipeline", "detect", *urls, "--model", str(model), "--track"]
    if jobs:
        command += ["--jobs", str(jobs)]
    read_end, write_end = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    process = await asyncio.create_subprocess_exec(*command, stdout=write_end, stderr=asyncio.subprocess.PIPE)
    os.close(write_end)
    records = asyncio.StreamReader(limit=1 << 24)
    pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(records), os.fdopen(read_end, "rb")
    )
    server_process = psutil.Process()
    fallbacks: list[str] = []

    async def read_records() -> None:
        by_url = dict(zip(urls, cameras, strict=True))
        async for line in records:
            record = orjson.loads(line)
            by_url[record["source"]].note(record)

    async def read_messages() -> None:
        assert process.stderr is not None
        async for line in process.stderr:
            message = line.decode(errors="replace")
            sys.stderr.write(message)
            if _FALLBACK_WARNING in message:
                fallbacks.append(message.split(_FALLBACK_WARNING)[1].strip())

    async def pause(duration: float = 0.25) -> None:
        await asyncio.wait([reading], timeout=duration)
        if reading.done():
            raise reading.exception() or RuntimeError("detect has ended")

    reading = asyncio.create_task(read_records())
    messages = asyncio.create_task(read_messages())
    try:
        while not all(camera.has_records for camera in cameras):
            await pause()
        await pause(warm_up)
        meter = Meter(psutil.Process(process.pid))
        meter.cores()
        server_process.cpu_percent()
        for camera in cameras:
            camera.worst_lateness = 0.0
        usages: list[Usage] = []
        start = time.monotonic()
        end = start + seconds
        while time.monotonic() < end or len(usages) < 4:
            usages.append(await asyncio.to_thread(meter.read))
            await pause()
        load = {
            "processes": len(meter.processes),
            "cores": round(meter.cores(), 2),
            "server_cores": round(server_process.cpu_percent() / 100, 2),
            "server_most_late_ms": round(1000 * max(camera.worst_lateness for camera in cameras), 1),
        }
        for camera in cameras:
            camera.cut_every = None
        while not all(camera.is_watched for camera in cameras) and time.monotonic() < end + _RETURN_SECONDS:
            await pause()
        figures = _summary(cameras, since=start, until=end - 1)  # later frames may still be on their way
        figures["all_on_nvdec"] = meter.has_loaded_nvdec() and not fallbacks
        figures["fallbacks"] = fallbacks
        return figures | load | _usage_summary(usages)
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await asyncio.wait([reading])
        await records.read()
        await messages
        await process.wait()
        pipe.close()
        for server in servers:
            server.close()


def _usage_summary(usages: list[Usage]) -> dict[str, Any]:
    peaks = [Usage(*quarter.max(axis=0).tolist()) for quarter in np.array_split(np.array(usages), 4)]
    return {
        "nvdec_percent": round(float(np.mean([usage.nvdec_percent for usage in usages]))),
        "peak_mib_by_quarter": [peak.host_mib for peak in peaks],
        "peak_gpu_mib_by_quarter": [peak.gpu_mib for peak in peaks],
    }


def _summary(cameras: list[Camera], until: float, since: float = 0) -> dict[str, Any]:
    frames = 0
    latencies = []
    for visit in (visit for camera in cameras for visit in camera.visits):
        for index, sent in enumerate(visit.sent[:-1]):  # FFmpeg holds the last one back until it has given up waiting
            if max(since, visit.sent[0] + _SETTLING_SECONDS) <= sent < until:
                frames += 1
                if index in visit.recorded:
                    latencies.append(visit.recorded[index] - sent)
    figures: dict[str, Any] = {"cameras": len(cameras), "frames": frames}
    if latencies:
        figures["share_dropped"] = round(1 - len(latencies) / frames, 4)
        figures["median_ms"] = round(1000 * float(np.median(latencies)), 1)
        figures["p99_ms"] = round(1000 * float(np.percentile(latencies, 99)), 1)
    figures["cuts"] = sum(camera.cuts for camera in cameras)
    figures["losses"] = sum(camera.losses for camera in cameras)
    figures["returns"] = sum(camera.returns for camera in cameras)
    figures["watched_at_the_end"] = sum(camera.is_watched for camera in cameras)
    delays = [delay for camera in cameras for delay in camera.return_delays]
    if delays:
        figures["slowest_return_s"] = round(max(delays), 1)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", type=Path, required=True, help="an engine, or an ONNX file")
    add("--clip", type=Path, required=True, help="what each camera shows, at the clip's own size")
    add("--cameras", type=int, default=100)
    add("--fps", type=int, default=30)
    add("--seconds", type=float, default=60)
    add("--warm-up", type=float, default=5, metavar="SECONDS", help="left out, once every camera has had a record")
    add("--cut-every", type=float, metavar="SECONDS", help="the mean time between a camera's outages")
    add("--jobs", type=int, help="for detect")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `detect` is ended too
    pictures = encode(args.clip, args.fps)
    cameras = [Camera(pictures, args.fps, args.cut_every, seed) for seed in range(args.cameras)]
    print(json.dumps(asyncio.run(watch(args.model, cameras, args.seconds, args.warm_up, args.jobs))))


if __name__ == "__main__":
    main()
