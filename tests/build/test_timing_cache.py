"""Builds that share a timing cache. TensorRT-RTX keeps no timings, so a stand-in for the configuration does."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.build.timing_cache import TimingCache
from pipeline.errors import PipelineError
from pipeline.ownership import MANIFEST


class Cache:
    def __init__(self, layers):
        self.layers = set(layers)

    def combine(self, other, ignore_mismatch):
        self.layers |= other.layers
        return True

    def serialize(self):
        time.sleep(0.005)  # invites another thread in, between reading the file and writing it
        return json.dumps(sorted(self.layers)).encode()


class Config:
    def create_timing_cache(self, stored):
        return Cache(json.loads(stored or b"[]")) if stored[:1] in b"[" else None

    def set_timing_cache(self, cache, ignore_mismatch):
        self.cache = cache
        return True


@pytest.mark.parametrize(("before", "kept"), [(None, []), (b'["old"]', ["old"]), (b"junk", [])])
def test_builds_side_by_side_keep_each_others_timings(tmp_path, before, kept):
    path = tmp_path / "timings"
    if before:
        path.write_bytes(before)
    layers = [f"layer{number}" for number in range(8)]
    configs = [Config() for _ in layers]
    caches = [TimingCache(config, path, overwrite=before == b"junk") for config in configs]
    for config, layer in zip(configs, layers, strict=True):
        config.cache.layers.add(layer)
    with ThreadPoolExecutor(len(layers)) as pool:
        list(pool.map(TimingCache.save, caches))
    assert json.loads(path.read_bytes()) == [*layers, *kept]
    assert {file.name for file in tmp_path.iterdir()} == {"timings", MANIFEST}


@pytest.mark.gpu
def test_tensorrt_merges_the_timings_of_two_builds(tmp_path):
    """Two builds of one convolution each, both of which start before the other has saved."""
    import numpy as np
    import onnx

    from pipeline.backends.tensorrt.engine import open_gpu
    from pipeline.build.builder import Settings, prepare

    path = tmp_path / "timings"
    with open_gpu(0).current():
        builds = []
        for channels in (8, 24):
            model = onnx.parser.parse_model(
                f'<ir_version: 8, opset_import: ["" : 17]> g (float[1,8,8,8] x) => (float[1,{channels},8,8] y)'
                "{ y = Conv(x, w) }"
            )
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((channels, 8, 1, 1), "f4"), "w"))
            builds.append(prepare(model, None, {}, Settings("fp32", 3)))
        caches = [TimingCache(build.config, path) for build in builds]
        alone = []
        for (builder, parsed, config), cache in zip(builds, caches, strict=True):
            assert builder.build_serialized_network(parsed.network, config)
            alone.append(len(bytes(config.get_timing_cache().serialize())))
            cache.save()
        assert path.stat().st_size > max(alone)

        (tmp_path / "notes.txt").write_text("no timing cache, and somebody's work\n" * 10)
        with pytest.raises(PipelineError, match="overwrite"):
            TimingCache(builds[0].config, tmp_path / "notes.txt")
