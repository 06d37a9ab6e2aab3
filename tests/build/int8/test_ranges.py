import numpy as np
import pytest

from pipeline.build.int8.options import METHODS
from pipeline.build.int8.ranges import choose_range, histogram


def activations(magnitude=1.0):
    """SiLU of a long-tailed distribution."""
    values = np.random.default_rng(0).laplace(size=400_000)
    return (magnitude * values / (1 + np.exp(-values))).astype(np.float32)


@pytest.mark.parametrize("magnitude", [1e-4, -1.0, 3e4])
def test_ranges_agree_with_the_values_themselves(magnitude):
    values = activations(magnitude)
    counts, top = histogram(values), np.abs(values).max()
    assert top <= choose_range(counts, "max") <= 1.01 * top
    wanted = np.percentile(np.abs(values), 99.999, method="inverted_cdf")
    assert choose_range(counts, "percentile") == pytest.approx(wanted, rel=0.01)

    def error(limit):
        return np.mean((np.clip(np.rint(values / limit * 127), -127, 127) * limit / 127 - values) ** 2)

    assert error(choose_range(counts, "mse")) <= 1.03 * min(map(error, top * np.linspace(0.3, 1, 30)))


def test_entropy_keeps_an_even_spread_and_drops_a_lone_outlier():
    values = np.random.default_rng(0).uniform(0, 1, 400_000).astype(np.float32)
    assert choose_range(histogram(values), "entropy") == pytest.approx(1, rel=0.02)
    values = np.append(activations(), np.float32(100))
    assert np.percentile(values, 99) < choose_range(histogram(values), "entropy") < 25


@pytest.mark.parametrize("method", METHODS)
def test_odd_tensors_get_a_usable_range(method):
    assert choose_range(histogram(np.zeros(100, np.float32)), method) == 1
    sparse = np.float32([*np.zeros(300_000), 2, 2, np.nan, np.inf])
    assert choose_range(histogram(sparse), method) == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize("weight", [0.1, 10])
def test_clipping_counts_as_much_as_it_is_told_to(weight):
    values = abs(np.random.default_rng(0).laplace(size=100_000)).astype(np.float32)

    def error(limit):
        rounded = np.minimum(np.rint(values / limit * 127), 127) * limit / 127
        return np.where(values > limit, weight, 1) @ (values - rounded) ** 2

    best = min(values.max() * np.linspace(0.3, 1, 100), key=error)
    assert choose_range(histogram(values), "mse", weight) == pytest.approx(best, rel=0.05)
    assert choose_range(histogram(values), "mse") != pytest.approx(best, rel=0.05)
