"""Time `serve` on loopback, beside FastAPI and LitServe around Ultralytics. Prints a line of JSON for each part.

generator   the load generator against a server that does nothing
one         one client
many        64 clients
fastapi     the first peer, with one client and with 64
litserve    the second peer, likewise
overload    three times as many clients as the queue holds, which obey Retry-After; 5% of the bodies are bad or huge
flood       the same bodies at three times the rate of `many`, from clients that never hold back
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from pipeline.concurrency import cores
from pipeline.serve.options import KEY_VARIABLE, Limits
from scripts.benchmarks.http_load import LOOPBACK, Load, LoadGenerator, Tally, has_same_objects

PEERS = ("fastapi", "litserve")
PARTS = ("generator", "one", "many", *PEERS, "overload", "flood")

_CLIENTS = 64
_BAD_SHARE = 0.05
_START_SECONDS = 90
_FLAT_GROWTH = 1.05  # from the second quarter of an overload to the last

Figures = dict[str, Any]


class Server:
    """A server in a process group of its own, on a free port. "{port}" among the words stands for that."""

    def __init__(self, *words: object) -> None:
        with socket.create_server((LOOPBACK, 0)) as probe:
            self.port = probe.getsockname()[1]
        command = [sys.executable, "-m", *(str(word).replace("{port}", str(self.port)) for word in words)]
        environment = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115, it lives as long as the server
        self._deadline = time.monotonic() + _START_SECONDS
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._process = subprocess.Popen(
            command, stdout=self._log, stderr=self._log, env=environment, start_new_session=True
        )
        self.usage = psutil.Process(self._process.pid)

    def ask(self, path: str, body: bytes | None = None) -> bytes:
        with self._opener.open(f"http://{LOOPBACK}:{self.port}{path}", body, timeout=5) as response:
            return response.read()

    def wait_until_ready(self) -> None:
        while True:
            with suppress(OSError):
                self.ask("/health")
                return
            if self._process.poll() is not None or time.monotonic() > self._deadline:
                self._log.seek(0)
                raise RuntimeError(f"the server is not running: {self._log.read()[-1200:].decode(errors='replace')}")
            time.sleep(0.1)

    def close(self) -> None:
        if not self._log.closed:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._log.close()


class Benchmark:
    """The parts, as methods. All servers start side by side, and only `generator` is timed while they do."""

    def __init__(self, args: argparse.Namespace, stack: ExitStack) -> None:
        self._seconds = args.seconds
        self._overload_seconds = args.overload_seconds
        self._photos = tuple(sorted(args.photos.glob("*.jpg"))[: args.count])
        self._rates: dict[str, float] = {}  # at 64 clients
        commands = {
            "null": ["scripts.benchmarks.serve_peers", "null", "{port}"],
            "ours": ["pipeline", "serve", "--model", args.engine, "--port", "{port}"],
        }
        for peer in set(PEERS) & set(args.parts):
            commands[peer] = ["scripts.benchmarks.serve_peers", peer, "{port}", args.peer_engine]
        self._servers = {name: stack.enter_context(closing(Server(*words))) for name, words in commands.items()}
        self._starting = [server for name, server in self._servers.items() if name != "null"]
        self._generator = stack.enter_context(closing(LoadGenerator(args.processes)))

    def generator(self) -> Figures:
        null = self._servers["null"]
        null.wait_until_ready()
        self._generator.run(Load(null.port, self._photos, _CLIENTS, 0.1))  # for its processes to start
        many = self._time(Load(null.port, self._photos, _CLIENTS, 1.5))
        one = self._time(Load(null.port, self._photos, 1, 0.5, warm_up_seconds=0))
        null.close()
        return {"processes": self._generator.processes, "one": one, "many": many}

    def one(self) -> Figures:
        return self._time_ours(1, self._seconds / 2)

    def many(self) -> Figures:
        figures = self._time_ours(_CLIENTS, self._seconds)
        self._rates["ours"] = figures["served_per_s"]
        return figures

    def peer(self, name: str) -> Figures:
        with closing(self._ready(name)) as server:
            load = partial(Load, server.port, self._photos, multipart=name == "litserve")
            many = self._time(load(_CLIENTS, self._seconds, warm_up_seconds=1))
            figures = {"many": many, "one": self._time(load(1, self._seconds / 4, warm_up_seconds=0))}
        if "ours" in self._rates and many["served_per_s"]:
            figures["ours_over_peer"] = round(self._rates["ours"] / many["served_per_s"], 2)
        return figures

    def overload(self) -> Figures:
        return self._overload(None)

    def flood(self) -> Figures:
        return self._overload(3 * self._peak_rate())

    def _overload(self, rate: float | None) -> Figures:
        seconds = self._overload_seconds
        peak = self._peak_rate()
        figures = self._time_ours(3 * Limits.max_queue, seconds, warm_up_seconds=1, rate=rate, bad_share=_BAD_SHARE)
        _, second, _, last = figures["peak_mib_by_quarter"]
        figures["memory_is_flat"] = last <= _FLAT_GROWTH * second
        figures["share_of_peak_served"] = round(figures["served_per_s"] / peak, 3)
        figures["answered_over_peak"] = round(sum(figures["statuses"].values()) / seconds / peak, 2)
        # The check of the boxes means something only if it notices a neighbour's.
        swaps = [not has_same_objects(*pair) for pair in zip(self._expected, self._expected[1:], strict=False)]
        figures["share_of_swaps_noticed"] = round(float(np.mean(swaps)), 3)
        return figures

    def _peak_rate(self) -> float:
        if "ours" not in self._rates:
            self.many()
        return self._rates["ours"]

    def _ready(self, name: str) -> Server:
        """A server, once it and all others have started or failed to."""
        while self._starting:
            with suppress(RuntimeError):  # its own part reports it
                self._starting.pop().wait_until_ready()
        self._servers[name].wait_until_ready()
        return self._servers[name]

    @cached_property
    def _expected(self) -> list[Figures]:
        """Each photo's record when it is the only request."""
        ours = self._ready("ours")
        return [json.loads(ours.ask("/detect", photo.read_bytes())) for photo in self._photos]

    def _time(self, load: Load) -> Figures:
        return _summary(self._generator.run(load), load)

    def _time_ours(self, connections: int, seconds: float, **options: Any) -> Figures:
        """With every answer checked, and the server's memory, processor time and batches watched."""
        ours = self._ready("ours")
        load = Load(ours.port, self._photos, connections, seconds, expected=self._expected, **options)
        before = _metrics(ours)
        ours.usage.cpu_percent()
        memory: list[int] = []
        tally = self._generator.run(load, watch=lambda: memory.append(ours.usage.memory_info().rss >> 20))
        figures = _summary(tally, load)
        figures["server_cores"] = round(ours.usage.cpu_percent() / 100, 2)
        figures["peak_mib_by_quarter"] = [int(quarter.max()) for quarter in np.array_split(memory, 4)]
        growth = {name: value - before[name] for name, value in _metrics(ours).items()}
        figures["mean_batch"] = round(growth["pipeline_batch_size_sum"] / growth["pipeline_batch_size_count"], 1)
        return figures


def _metrics(server: Server) -> dict[str, float]:
    families = text_string_to_metric_families(server.ask("/metrics").decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


def _summary(tally: Tally, load: Load) -> Figures:
    figures: Figures = {"clients": load.connections, "served_per_s": round(tally.statuses[200] / load.seconds, 1)}
    if tally.latencies:
        figures["median_ms"] = round(1000 * float(np.median(tally.latencies)), 2)
        figures["p99_ms"] = round(1000 * float(np.percentile(tally.latencies, 99)), 2)
    figures["statuses"] = dict(sorted(tally.statuses.items()))
    figures["wrong"] = tally.wrong
    figures["unanswered"] = tally.unanswered
    if load.rate:
        figures["not_sent"] = tally.not_sent
    return figures


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="default: all")
    add("--engine", type=Path, required=True, help="our engine, or an ONNX file")
    add("--peer-engine", type=Path, help="Ultralytics' own engine or ONNX file, for batches of 1 to 32")
    add("--photos", type=Path, required=True, help="a folder of .jpg files")
    add("--count", type=int, default=400, help="the most photos to use")
    add("--seconds", type=float, default=3, help="for each rate")
    add("--overload-seconds", type=float, default=60)
    add("--processes", type=int, default=max(1, min(6, cores() // 2)), help="of the load generator")
    args = parser.parse_args()
    args.parts = args.parts or PARTS
    if not set(args.parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if set(args.parts) & set(PEERS) and not (args.peer_engine and args.peer_engine.is_file()):
        parser.error("the peers need a file as --peer-engine")
    if not any(args.photos.glob("*.jpg")):
        parser.error(f"{args.photos} holds no .jpg file")
    return args


def main() -> int:
    args = _parse()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # so that the servers are ended too
    status = 0
    start = time.monotonic()
    with ExitStack() as stack:
        benchmark = Benchmark(args, stack)
        for part in sorted(set(args.parts), key=PARTS.index):
            try:
                figures = benchmark.peer(part) if part in PEERS else getattr(benchmark, part)()
            except Exception as error:
                figures = {"error": f"{type(error).__name__}: {error}"}
                status = 1
            print(json.dumps({"part": part, **figures, "ended_at_s": round(time.monotonic() - start, 1)}), flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
