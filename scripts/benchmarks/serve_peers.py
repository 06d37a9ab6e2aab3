"""The servers that ours is timed beside: `python -m scripts.benchmarks.serve_peers KIND PORT [MODEL]`.

Each listens on loopback, and answers GET /health and POST /detect.
"""

import argparse
import asyncio
import os
import socket
import threading
from pathlib import Path
from typing import Any

import uvloop

from scripts.benchmarks.http_load import CONTENT_LENGTH, LOOPBACK
from scripts.benchmarks.serve_model import Ultralytics, decode

_NULL_PROCESSES = 4


def run_fastapi(port: int, model: Path) -> None:
    """Requests are decoded side by side, and take turns on the model, which is not thread-safe."""
    import uvicorn
    from fastapi import FastAPI, Request
    from fastapi.concurrency import run_in_threadpool
    from fastapi.responses import JSONResponse

    peer = Ultralytics(model, 1)
    turn = threading.Lock()
    app = FastAPI()

    def detect(data: bytes) -> dict[str, Any]:
        image = decode(data)
        with turn:
            return peer.records([image])[0]

    @app.post("/detect")
    async def post(request: Request) -> JSONResponse:
        return JSONResponse(await run_in_threadpool(detect, await request.body()))

    @app.get("/health")
    async def health() -> str:
        return "ok"

    uvicorn.run(app, host=LOOPBACK, port=port, log_level="warning")


def run_litserve(port: int, model: Path) -> None:
    """LitServe gathers requests into batches for one worker. It takes an image only in a multipart form."""
    import litserve

    from scripts.benchmarks.serve_litserve import DetectApi

    server = litserve.LitServer(DetectApi(model), accelerator="cpu" if model.suffix == ".onnx" else "cuda", devices=1)
    server.run(host=LOOPBACK, port=port, log_level="warning", generate_client_file=False)


class _NullProtocol(asyncio.Protocol):
    """Counts a request's bytes, and answers when all are there."""

    transport: Any
    missing = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if not self.missing:
            head = data[: data.index(b"\r\n\r\n") + 4]
            length = CONTENT_LENGTH.search(head)
            self.missing = len(head) + (int(length[1]) if length else 0)
        self.missing -= len(data)
        if not self.missing:
            self.transport.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}")


def run_null(port: int) -> None:
    """A server that does nothing, in several processes, to show how fast the load generator is."""
    for _ in range(_NULL_PROCESSES - 1):
        if os.fork() == 0:
            break

    async def answer() -> None:
        listener = socket.create_server((LOOPBACK, port), reuse_port=True)
        server = await asyncio.get_running_loop().create_server(_NullProtocol, sock=listener)
        await server.serve_forever()

    uvloop.run(answer())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("null", "fastapi", "litserve"))
    parser.add_argument("port", type=int)
    parser.add_argument("model", type=Path, nargs="?")
    args = parser.parse_args()
    os.environ["YOLO_OFFLINE"] = "true"
    os.environ["YOLO_AUTOINSTALL"] = "false"
    if args.kind == "null":
        run_null(args.port)
    elif args.kind == "fastapi":
        run_fastapi(args.port, args.model)
    else:
        run_litserve(args.port, args.model)


if __name__ == "__main__":
    main()
