"""The figures for Prometheus. They are plain numbers until they are scraped, since its counters each take a lock."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from pipeline.detector import Detector
from pipeline.serve.options import Limits

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)
_USUAL_STATUSES = (200, 400, 401, 403, 408, 413, 422, 500, 503)  # shown from 0, so that `rate` sees the first one


class Metrics(Collector):
    """Counts the requests to /detect."""

    def __init__(self, detector: Detector, limits: Limits) -> None:
        self._detector = detector
        self._limits = limits
        self._by_status = Counter(dict.fromkeys(_USUAL_STATUSES, 0))
        self._by_bucket = [0] * (len(_BUCKET_SECONDS) + 1)
        self._seconds = 0.0
        self._registry = CollectorRegistry()  # its own, so that it clashes with none in an application around it
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def count_result(self, seconds: float) -> None:
        self._by_status[200] += 1
        self._by_bucket[bisect_left(_BUCKET_SECONDS, seconds)] += 1
        self._seconds += seconds

    def count_error(self, status: int) -> None:
        self._by_status[status] += 1

    def as_text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("pipeline_requests", "Requests to /detect, by status.", labels=["status"])
        for status, count in sorted(self._by_status.items()):
            requests.add_metric([str(status)], count)
        yield requests
        errors = self._by_status.total() - self._by_status[200]
        yield CounterMetricFamily("pipeline_errors", "Requests to /detect that got no result.", errors)

        buckets = list(zip([*map(str, _BUCKET_SECONDS), "+Inf"], accumulate(self._by_bucket), strict=True))
        explanation = "The time from a request's headers to its result."
        yield HistogramMetricFamily("pipeline_request_seconds", explanation, buckets, self._seconds)

        stats = self._detector.stats()
        capacity = min(stats.capacity, self._limits.max_queue)
        yield SummaryMetricFamily("pipeline_batch_size", "Images in a batch.", stats.batches, stats.images)
        yield GaugeMetricFamily("pipeline_queue_length", "Images that wait for a batch.", stats.waiting)
        yield GaugeMetricFamily("pipeline_queue_capacity", "The most images that may wait.", capacity)
