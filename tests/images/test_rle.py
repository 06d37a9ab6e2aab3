import numpy as np
import pytest

from pipeline import rle

coco = pytest.importorskip("pycocotools.mask")


def masks():
    random = np.random.default_rng(0)
    yield from (np.zeros((5, 7), bool), np.ones((5, 7), bool), np.ones((1, 1), bool))
    for _ in range(300):
        height, width = random.integers(1, 90, 2)
        mask = np.zeros((height, width), bool)
        top, bottom = np.sort(random.integers(-20, height + 20, 2).clip(0))
        left, right = np.sort(random.integers(-20, width + 20, 2).clip(0))
        window = mask[top:bottom, left:right]
        window[:] = random.random(window.shape) < random.choice([0.02, 0.5, 1])
        yield mask


def by_pycocotools(mask):
    return coco.encode(np.asfortranarray(mask, np.uint8))


def test_masks_are_written_and_read_as_pycocotools_does():
    all_masks = list(masks())
    edges = [np.flatnonzero(np.diff(mask.T.ravel(), prepend=False)) for mask in all_masks]
    areas = np.array([mask.size for mask in all_masks])
    texts = rle.encode(np.concatenate(edges), np.array([len(some) for some in edges]), areas)
    for mask, text in zip(all_masks, texts, strict=True):
        assert text == by_pycocotools(mask)["counts"].decode()
        assert np.array_equal(rle.decode(text, *mask.shape), mask)


def test_the_box_of_a_mask_is_its_bounding_rectangle():
    for mask in masks():
        encoded = by_pycocotools(mask)
        bitmap, left, top = rle.decode_box(encoded["counts"].decode(), *mask.shape)
        rows, columns = bitmap.shape
        assert [left, top, columns, rows] == coco.toBbox(encoded).tolist()
        assert np.array_equal(bitmap, mask[top : top + rows, left : left + columns])


def test_a_small_mask_in_a_huge_image_is_decoded_alone():
    side = 100_000  # the whole bitmap would take 10 GB
    first = 70_000 * side + 50_000
    (text,) = rle.encode(
        np.array([first, first + 3, first + side, first + side + 2]), np.array([4]), np.array([side**2])
    )
    bitmap, left, top = rle.decode_box(text, side, side)
    assert (left, top) == (70_000, 50_000)
    assert bitmap.tolist() == [[True, True], [True, True], [True, False]]
