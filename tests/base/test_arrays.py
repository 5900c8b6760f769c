import numpy as np
import pandas as pd
import pytest

import polycast as pc
from polycast.base.arrays import as_floats, as_points


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_as_floats_converts_dates_to_seconds(unit):
    dates = pd.Series(np.array(["1970-01-02", "1970-01-03"], f"datetime64[{unit}]"))
    frame = pd.DataFrame({"t": dates, "dt": dates - dates[0], "tz": dates.dt.tz_localize("UTC")})
    assert as_floats(dates, "X").tolist() == [86_400, 172_800]
    assert as_floats(frame, "X").tolist() == [[86_400, 0, 86_400], [172_800, 86_400, 172_800]]


def test_as_floats_rejects_masked_entries():
    assert as_floats(np.ma.array([1.0, 2.0], mask=False), "X").tolist() == [1, 2]
    with pytest.raises(pc.InputError, match="X has 1 masked"):
        as_floats(np.ma.array([1.0, 2.0], mask=[0, 1]), "X")


def test_as_points_rejects_other_value_of_fixed_input():
    frame = pd.DataFrame({"Rate (rad/s)": [0.5, -2], "angle": [1.0, 2.0]})
    assert as_points(frame[:1], ["angle"], fixed={"rate": 0.5})[0].tolist() == [[1]]
    with pytest.raises(pc.InputError, match="rate = -2"):
        as_points(frame, ["angle"], fixed={"rate": 0.5})
