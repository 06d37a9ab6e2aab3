"""POST /detect.

It shares one interpreter with the detector, thousands of times a second, so it speaks ASGI with no framework between.
"""

import asyncio
import time
from collections.abc import Sequence
from functools import lru_cache, partial

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from pipeline.detector import Detector
from pipeline.errors import ImageError, OutOfMemoryError, PipelineError, QueueFullError
from pipeline.outputs.records import json_line, record
from pipeline.results import Detections
from pipeline.serve.bridge import FutureBridge
from pipeline.serve.health import Health
from pipeline.serve.metrics import Metrics
from pipeline.serve.options import Limits
from pipeline.serve.query import Query, parse_query
from pipeline.serve.replies import Header, Headers, Refusal, drop_tracebacks, send_json, try_later
from pipeline.serve.uploads import BodyReader, check_picture, find_upload

_CLIENT_GONE = 499  # nginx's status for it; only ever counted, never sent
_QUEUE_IS_FULL = "the queue is full"


class DetectEndpoint:
    """Reads a request's image, queues it, and answers with its record."""

    def __init__(self, detector: Detector, limits: Limits, health: Health, metrics: Metrics) -> None:
        self._detector = detector
        self._limits = limits
        self._health = health
        self._metrics = metrics
        self._bodies = BodyReader(limits)
        self._parse_query = lru_cache(maxsize=128)(partial(parse_query, detector))
        self._bridge: FutureBridge | None = None
        self._queued = 0  # images given to the detector whose results have not come back

    async def __call__(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        """Answer a request. Raises a `Refusal`, and sends nothing, if it is refused before its body's end."""
        start = time.perf_counter()
        self._bodies.check_announced_size(headers)
        query = self._parse_query(scope["query_string"])
        self._check_room()
        stats = self._detector.stats()
        if stats.waiting >= stats.capacity:
            raise try_later(_QUEUE_IS_FULL)
        try:
            status, answer, more_headers = await self._answer(headers, query, receive)
        except ClientDisconnect:
            self._metrics.count_error(_CLIENT_GONE)
            return
        if status == 200:
            self._metrics.count_result(time.perf_counter() - start)
        else:
            self._metrics.count_error(status)
        await send_json(send, status, answer, *more_headers)

    async def _answer(self, headers: Headers, query: Query, receive: Receive) -> tuple[int, bytes, Sequence[Header]]:
        """The status, body and further headers. The image is freed on return, however slowly its client reads."""
        body = await self._bodies.read(receive)
        source = None
        try:
            upload = await find_upload(body, headers)
            source = upload.name
            found = await self._detect(upload.data, query)
        except Refusal as refusal:
            drop_tracebacks(refusal)
            return refusal.status, refusal.body(source), refusal.headers
        finally:
            self._bodies.release(body)
        found.source = source
        return 200, json_line(record(found)), ()

    def _check_room(self) -> None:
        if not self._health.is_warm:
            raise try_later("the model is not ready")
        if self._queued >= self._limits.max_queue:
            raise try_later(_QUEUE_IS_FULL)

    async def _detect(self, data: bytes, query: Query) -> Detections:
        """Run one image. Whatever goes wrong is raised as a `Refusal`."""
        try:
            await check_picture(data, self._limits)
            self._check_room()  # others may have come in during the upload
            future = self._detector.submit(data, conf=query.conf, classes=query.classes, block=False)
            self._queued += 1
            try:
                found = await self._current_bridge().wrap(future)
            finally:
                self._queued -= 1
        except ImageError as error:
            raise Refusal(422, str(error)) from None
        except QueueFullError:
            raise try_later(_QUEUE_IS_FULL) from None
        except OutOfMemoryError as error:
            self._health.note_error(error)
            raise try_later("the server is out of memory") from None
        except PipelineError as error:
            self._health.note_error(error)
            raise Refusal(500, "detection failed, through no fault of the request. The server's log says why") from None
        self._health.note_result()
        return found

    def _current_bridge(self) -> FutureBridge:
        """The bridge to the running loop. An application outlives its loop where a test client makes one each time."""
        loop = asyncio.get_running_loop()
        if self._bridge is None or self._bridge.loop is not loop:
            self._bridge = FutureBridge(loop)
        return self._bridge
