import numpy as np
import pytest

import polycast as pc

TEXT = """// two inputs, two hidden units, one output
2,2,1,2,
2,2,1,
0,
-1,0,
3,10,
1,5,100,
2,10,4,
1,2,
-3,4,
0.5,
0.25,
2,-1,
7,
"""


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "m.nnet").write_bytes(text.encode(encoding))
    return pc.load_model(tmp_path / "m.nnet")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(TEXT, "utf-8"), (TEXT.replace(",\n", "\r\n\r\n").replace(",", ", "), "utf-8-sig")],
)
def test_load_model_clips_and_scales_nnet_inputs(tmp_path, text, encoding):
    model = load(tmp_path, text, encoding)
    # (2, 7.5) scales to (0.5, 0.25), giving units 1.5 and 0; (9, -4) is clipped to (3, 0).
    assert model([[2, 7.5], [9, -4]]).tolist() == [[140], [132]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("7,\n", "", "lines of numbers"),
        ("2,2,1,2,", "2,3,1,2,", "disagree"),
        ("2,2,1,2,\n2,2,1,", "2,2,1,2,\n2,99999999999,1,", "lines of numbers"),
        ("2,-1,", "2,", "1 numbers instead of 2"),
        ("0.25", "nan", "not finite"),
        ("0.25", "a", "could not convert"),
        ("2,10,4", "0,10,4", "range of 0"),
        ("3,10,", "-3,10,", "minimum above"),
    ],
)
def test_load_model_reports_corruption(tmp_path, old, new, message):
    with pytest.raises(pc.ModelError, match=message):
        load(tmp_path, TEXT.replace(old, new))


def test_load_model_survives_mutated_files(tmp_path):
    rng, loaded = np.random.default_rng(0), 0
    for _ in range(300):
        letters = list(TEXT)
        for index in rng.integers(len(letters), size=2):
            letters[index] = rng.choice(["", "\n", ",", "-", "0", "9", "e999", "inf", "\x00", "é"])
        try:
            assert np.isfinite(load(tmp_path, "".join(letters))([1, 1])).all()
            loaded += 1
        except pc.ModelError:
            pass
    assert 10 < loaded < 290
