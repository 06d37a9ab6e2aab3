"""The benchmark's load generator must notice what it is there to notice."""

from contextlib import closing

import pytest

from tests.support import SCENES

http_load = pytest.importorskip("scripts.benchmarks.http_load")


def test_it_passes_right_answers_and_counts_swapped_ones(client):
    photos = tuple(path for path in SCENES if path.suffix == ".jpg")[:4]
    records = [client.post("/detect", content=photo.read_bytes()).json() for photo in photos]

    def run(expected, **options):
        return generator.run(http_load.Load(client.base_url.port, photos, 4, 0.5, 0, expected=expected, **options))

    with closing(http_load.LoadGenerator(1)) as generator:
        run(records)  # for its process to start
        right = run(records, bad_share=0.5)
        swapped = run(records[1:] + records[:1])
    assert (right.wrong, right.unanswered) == (0, 0)
    assert set(right.statuses) <= {200, 413, 422}
    assert swapped.wrong >= max(4, swapped.statuses[200])
