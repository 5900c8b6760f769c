"""Boxes with names, and unions of boxes."""

import numpy as np
import pandas as pd
import pytest

import polycast as pc
from polycast.polynomial.box import as_box, as_region

FRAME = pd.DataFrame({"rate": [-8.0, 8.0], "Angle (rad)": [-1.0, 2.0]})
NAMES = "angle", "rate"


@pytest.mark.parametrize(
    "box",
    [
        pc.Box(FRAME.min(), FRAME.max()),
        pc.Box(FRAME.min(), FRAME.max()[::-1]),
        pc.Box({"rate": -8, "angle": -1}, {"angle": 2, "rate": 8}),
        (FRAME.min(), FRAME.max()),
    ],
)
def test_as_box_matches_labels_by_name(box):
    assert as_box(box, NAMES) == pc.Box([-1, -8], [2, 8])


def test_labelled_box_is_matched_by_every_method():
    angle, rate = pc.variables(list(NAMES))
    box, p = pc.Box(FRAME.min(), FRAME.max()), angle + 0 * rate
    assert p.statistics(box).mean == pytest.approx(0.5)
    assert p.integrate(box) == pytest.approx(0.5 * 3 * 16)
    assert p.drop_small(3.0, box).dropped == pytest.approx(2)
    assert pc.approximate(p, box, order=1).box == pc.Box([-1, -8], [2, 8])
    assert box.contains(pd.DataFrame({"angle": [0, 7], "rate": [7, 0]})).tolist() == [True, False]


def test_as_box_refuses_other_names_and_ambiguous_pairs():
    with pytest.raises(pc.InputError, match="do not match"):
        as_box(pc.Box({"a": 0, "b": 0}, {"a": 1, "b": 1}), NAMES)
    with pytest.raises(pc.InputError, match="do not match"):
        pc.Box({"a": 0, "b": 0}, {"a": 1, "c": 1})
    with pytest.raises(pc.InputError, match="one interval per input"):
        as_box(([-1, 1], [0, 2]), NAMES)


def test_union_contains_exactly_its_boxes():
    boxes = [pc.Box([0, 0], [1, 1]), pc.Box([0.5, 2], [3, 3]), pc.Box([2, 0], [2, 1])]
    union, points = as_region(boxes), pc.Box([-1, -1], [4, 4]).sample(500).round(1)
    expected = np.any([box.contains(points) for box in boxes], axis=0)
    assert expected.any() and np.array_equal(union.contains(points), expected)
    assert union.contains(union.sample(100)).all() and union.hull == pc.Box([0, 0], [3, 3])
    with pytest.raises(pc.InputError, match=r"box\[1\] has 1 sides"):
        as_region([boxes[0], pc.Box(0, 1)])
