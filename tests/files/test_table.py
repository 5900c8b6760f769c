"""Tables as people save them give the clean table's values, or an error that names the line."""

import random
import tracemalloc
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from polycast import InputError, PolycastError
from polycast.files.table import read_table

NAMES = ("angle", "rate")
POINTS = [[0.5, -1.25], [2.0, 0.001], [-3.5, 4.0]]
BODY = "0.5,-1.25\n2,1e-3\n-3.5,4\n"
CLEAN = "angle,rate\n" + BODY


@pytest.fixture
def table(tmp_path):
    """Read text or bytes as a table."""

    def read(content, expected=()):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, expected)

    return read


SPELLINGS = {
    "clean": lambda text: text,
    "tabs": lambda text: text.replace(",", "\t"),
    "semicolons": lambda text: text.replace(",", ";"),
    "bars": lambda text: text.replace(",", "|"),
    "spaces": lambda text: text.replace(",", " "),
    "aligned": lambda text: "  " + text.replace(",", "    ").replace("\n", " \n  "),
    "spaces after commas": lambda text: text.replace(",", ", "),
    "spaces around commas": lambda text: text.replace(",", " , "),
    "quoted": lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"')[:-1],
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "decimal commas and tabs": lambda text: text.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": lambda text: SPELLINGS["quoted"](text).replace(".", ","),
    "closing delimiter": lambda text: text.replace("\n", ",\n"),
    "empty first column": lambda text: "," + text.replace("\n", "\n,")[:-1],
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n,\n \n"),
    "no last line end": lambda text: text.rstrip(),
    "typeset minus": lambda text: text.replace(",-", ",−"),
}
ENCODINGS = {
    "utf-8": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "windows": lambda text: text.replace("\n", "\r\n").encode(),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("rows", [1, 2, 3])
def test_read_table_ignores_spelling_and_encoding(table, spelling, rows):
    body = "".join(BODY.splitlines(keepends=True)[:rows])
    for header in ["angle,rate\n", ""]:
        for name, encode in ENCODINGS.items():
            result = table(encode(SPELLINGS[spelling](header + body)))
            assert result.read_points(NAMES).tolist() == POINTS[:rows], (header, name)
            assert result.header == (NAMES if header else None), name


@pytest.mark.parametrize(
    "title",
    [
        "Points\n",
        "Test points for the pendulum, run 3, March 2024\n\n",
        "Pendulum points,\n,\n",
        "Pendulum points, second run\n",
        "2024 measurements\n",
        "Report\nExported:,2024-03-01\nRows:,3\n\n",
        "# written by a script\n# version 2\n",
        "sep=,\n",
    ],
)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_read_table_skips_titles(table, title, delimiter):
    text = "RATE,Angle\n" + "".join(f"{rate},{angle}\n" for angle, rate in POINTS)
    assert (
        table((title + text).replace(",", delimiter), NAMES).read_points(NAMES).tolist() == POINTS
    )


@pytest.mark.parametrize(
    "text",
    [
        "Points of the second run\n" + BODY,
        "# angle rate\n" + BODY.replace(",", " "),
        "# angle,rate\n" + BODY,
        "# rate angle\n-1.25,0.5\n1e-3,2\n4,-3.5\n",
        "# rate (rad/s) angle (rad)\n-1.25 0.5\n1e-3 2\n4 -3.5\n# end of data\n",
        "#rate,angle\n-1.25,0.5\n1e-3,2\n4,-3.5\n",
        "rate (rad/s),angle [rad]\n-1.25,0.5\n1e-3,2\n4,-3.5\n",
        "angle,rate\nrad,rad/s\n" + BODY,
        "angle,rate\n[turns],-\n" + BODY,
        '# gain 3, offset 2, "run 1\n' * 500 + CLEAN,
        '"rate" "angle"\n"a" -1.25 0.5\n"b" 1e-3 2\n"c" 4 -3.5\n',
        "rate\tangle\n1\t-1.25\t0.5\n2\t1e-3\t2\n3\t4\t-3.5\n",
        "0,1\n0.5,-1.25\n2.0,0.001\n-3.5,4.0\n",
        "id,angle,rate\na,0.5,-1.25\nb,2,1e-3\nc,-3.5,4\nTotal,-1,2.751\n",
        CLEAN + "TOTAL:,2.751\n\nSource: a test rig\n",
        CLEAN.encode("utf-16-le"),
        ",0,1\n0,0.5,-1.25\n1,2,1e-3\n2,-3.5,4\n",
        'note,rate,id,angle\n"a, b",-1.25,7,0.5\n,1e-3,8,2\n"two\nlines",4,9,-3.5\n',
        "größe,angle,rate\né,0.5,-1.25\nü,2,1e-3\nñ,-3.5,4\n".encode("cp1252"),
    ],
)
def test_read_table_accepts_other_layouts(table, text):
    assert table(text).read_points(NAMES).tolist() == POINTS


def test_match_columns_accepts_default_names_from_one(table):
    assert table("x2,x1\n1,2\n").read_points(["x0", "x1"]).tolist() == [[2, 1]]
    assert table("X1,X0\n1,2\n").read_points(["x0", "x1"]).tolist() == [[2, 1]]


def test_match_columns_matches_non_ascii_names(table):
    assert table("Ω,θ\n1,2\n").read_points(["θ", "ω"]).tolist() == [[2, 1]]
    assert table("b,é\n1,2\n".encode("cp1252")).read_points(["É", "b"]).tolist() == [[2, 1]]


def test_read_table_reads_one_column(table):
    for text in ["1.5\n2\n", "x\n1.5\n2\n", "A title\n\nx\n1.5\n2\n", "Title\nx\n1.5\n2\n"]:
        assert table(text, ["x"]).read_points(["x"]).tolist() == [[1.5], [2]]


@pytest.mark.parametrize(
    "first",
    [
        "1",
        "1,2,3",
        "1,",
        ",2",
        "1,x",
        "x,2",
        "nan,nan",
        "NA,NA",
        "1.O,2.O",
        "1m,2m",
        "#DIV/0!,2",
        "#REF!,#REF!",
        "#1,2",
        "1;2",
    ],
)
@pytest.mark.parametrize("header", ["", "angle,rate\n"])
def test_read_table_reports_damaged_first_row(table, header, first):
    with pytest.raises(InputError, match=f"line {2 if header else 1}"):
        table(f"{header}{first}\n{BODY}").read_points(NAMES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("angle,rate\n", "no rows"),
        (CLEAN + "1\n", "line 5 has 1 cells"),
        (CLEAN + "1,2,3\n", "line 5 has 3 cells"),
        (CLEAN + BODY * 100 + "\n1,2,3\n", "line 306 has 3 cells"),
        (CLEAN + "1,inf\n", "line 5, column 'rate': 'inf'"),
        (CLEAN + "1,1_0\n", "line 5, column 'rate': '1_0'"),
        (CLEAN + "1,\n", "line 5, column 'rate': the cell is empty"),
        (CLEAN + '"1,2\n3,4\n', "line 5"),
        ("angle,rate\nabc,def\n" + BODY, "line 2"),
        ("rate,angel\n" + BODY, "missing: angle"),
        ("angle,rate,rate\n1,2,3\n", "2 names match 'rate'"),
        ("angle,rate\n0,5,1,25\n2,5,4,5\n", "decimal commas"),
        ("0,5,1,25\n2,5,4,5\n", "decimal commas"),
        ("angle;rate\n1,250;2\n3;4,500\n", "line 2, column 'angle'.*decimal comma"),
        ("angle;rate\n0,5;2\n3;4.500\n", "line 3, column 'rate'.*decimal comma"),
        ("a,b\n" + BODY, "do not match"),
        ("0,1\n0.5,1.6\n0.7,2.1\n", "may be a header"),
        ("0,1,2\n3,4,5\n", "may be a header"),
        ("id,angle,rate\na,1,2\nb,2,3\nTotal,9,9\n", "line 4: the row 'Total'"),
        ("angle,rate\n5 kg,1\n300 g,2\n", "line 2, column 'angle'.*another unit"),
        ("angle,rate\n01/02/2024,1\n03/02/2024,2\n", "line 2, column 'angle'.*ambiguous"),
        ('note,angle,rate\n"two\nlines",1,2\n\nx,3,NA\n', "line 5, column 'rate'"),
        ("angle,rate,note\n1,2,a\n3,4,\n5,b\n", "line 4 has 2 cells"),
        (b"PK\x03\x04\x14\x00\x00\x00\x08\x00\x81\x8d\xff", "not a text table"),
    ],
)
def test_read_table_names_cause_of_error(table, text, message):
    with pytest.raises(InputError, match=message):
        table(text).read_points(NAMES)


def test_read_column_returns_labels_or_numbers(table):
    result = table("Votes\nparty, tax, age\nleft, y, 30\nright, n, 41\nleft, ?, 52\n")
    assert [result.is_numeric(name) for name in result.names] == [False, False, True]
    assert result.read_column("TAX").tolist() == ["y", "n", "?"]
    assert result.read_column(-1).tolist() == [30, 41, 52]
    assert result.split_columns() == ([0, 1], [2])
    assert result.split_columns("Party") == result.split_columns("0") == ([1, 2], [0])


def test_read_table_keeps_first_row_of_text(table):
    body = "left,y,n\nright,n,n\nleft,y,y\n"
    assert (table(body).header, table(body).n_rows) == (None, 3)
    for title in ["", "Votes\n", "Votes,,\n"]:
        result = table(title + "party,tax,arms\n" + body)
        assert (result.header, result.n_rows) == (("party", "tax", "arms"), 3)


def test_read_column_reports_mistyped_number(table):
    with pytest.raises(InputError, match="line 5"):
        table(CLEAN + "l.5,2\n").read_column("angle")


def test_read_table_round_trips_random_tables(table):
    rng = np.random.default_rng(0)
    for _ in range(150):
        shape = rng.integers(1, 30), rng.integers(2, 15)
        values = rng.normal(size=shape) * 10.0 ** rng.integers(-8, 8, shape)
        values = values.round(rng.integers(3)) if rng.random() < 0.5 else values
        names = [f"v{j}" for j in range(shape[1])]
        lines = [names] * rng.integers(2) + [list(map(repr, row)) for row in values.tolist()]
        spelling = rng.choice(list(SPELLINGS))
        text = SPELLINGS[spelling]("".join(",".join(line) + "\n" for line in lines))
        assert np.array_equal(table(text).read_points(names), values), text


def test_read_table_survives_corrupt_bytes(table):
    rng, outcomes = random.Random(0), set()
    for _ in range(400):
        data = bytearray(CLEAN.encode())
        for _ in range(rng.randint(1, 6)):
            start = rng.randrange(len(data))
            data[start : start + rng.randint(0, 3)] = rng.choices(b',;\t "\n\r#.e-1a\0\xff\\', k=2)
        try:
            outcomes.add(table(bytes(data)).read_points(NAMES).shape[1])
        except PolycastError:
            outcomes.add("refused")
    assert outcomes == {2, "refused"}


@pytest.mark.parametrize("index", range(1, 7))
@pytest.mark.parametrize("damaged", ["7,8,9,1", "7,8"])
def test_read_table_reports_ragged_row(table, index, damaged):
    lines = ["1,2,3"] * 7
    lines[index] = damaged
    with pytest.raises(InputError, match=f"line {index + 2} has"):
        table("\n".join(["a,b,c", *lines]))


def test_read_labels_keeps_spelling(table):
    cells = ["007", "1.50", "TRUE", "false", "NA", "two words"]
    result = table("label,code,y\n" + "".join(f"{c} ,0{k},1\n\n" for k, c in enumerate(cells)))
    assert result.read_labels("label").tolist() == cells
    assert result.read_labels("code").tolist() == ["00", "01", "02", "03", "04", "05"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("before", [0, 30_000])
def test_read_table_decodes_single_accent(tmp_path, encoding, before):
    rows = ["name,y", *["plain,1"] * before, "caf\u00e9,2", *["plain,1"] * (30_000 - before)]
    (tmp_path / "long.csv").write_bytes("\n".join(rows).encode(encoding))
    assert read_table(tmp_path / "long.csv").read_labels("name")[before] == "caf\u00e9"


def test_read_table_composes_accents(table):
    whole, apart = "gr\u00fcn", "gru\u0308n"
    result = table(f"{apart},y\n{whole},1\n{apart},2\nrot,3\n")
    assert result.names[0] == whole
    assert (
        result.read_labels(whole).tolist()
        == result.read_labels(apart).tolist()
        == [whole, whole, "rot"]
    )


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,000.00", "12.5", "1,250"], [1000, 12.5, 1250]),
        (["1.234,56", "0,5", "4.500"], [1234.56, 0.5, 4500]),
        (["1\xa0200,5", "1'300", "12,34,567"], [1200.5, 1300, 1234567]),
        (["$12.50", "-$3", "($1,200.00)", "0"], [12.5, -3, -1200, 0]),
        (["12,50 €", "3 €"], [12.5, 3]),
        (["13.5%", "-7 %"], [0.135, -0.07]),
        (["2.5 kg", "3 kg"], [2.5, 3]),
        (["1.5D+02", "1e-3"], [150, 0.001]),
        (["True", "FALSE"], [1, 0]),
        (["10:30", "00:01"], [37_800, 60]),
    ],
)
def test_read_numbers_understands_formatted_cells(table, cells, expected):
    result = table("x,y\n" + "".join(f'"{cell}",1\n' for cell in cells))
    assert result.read_numbers(["x"])[:, 0].tolist() == expected


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M"),
        *("%d-%b-%Y", "%B %d, %Y", "%d %b %Y", "%m/%d/%Y %I:%M:%S %p"),
    ],
)
def test_read_column_converts_dates_to_seconds(table, date_format):
    dates = [datetime(2024, 2, day, tzinfo=UTC) for day in (1, 3, 28)]
    result = table("day,y\n" + "".join(f'"{date:{date_format}}",1\n' for date in dates))
    assert result.read_column("day").tolist() == [date.timestamp() for date in dates]


def test_read_table_recognizes_header_of_unnamed_frame(table):
    values = np.random.default_rng(0).normal(size=(5, 3))
    for index in False, True:
        result = table(pd.DataFrame(values).to_csv(index=index))
        assert np.array_equal(result.read_points(["a", "b", "c"]), values)
    assert table("0,1\n1,0\n1,1\n").n_rows == 3


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1251", ["Москва", "Казань"]),
        ("cp1250", ["Łódź", "Gdańsk", "Częstochowa", "Białystok", "Wałbrzych", "Świnoujście"]),
        ("cp932", ["東京", "大阪"]),
    ],
)
def test_read_labels_decodes_windows_code_pages(table, encoding, labels):
    text = "city,y\n" + "".join(f"{label},1\n" for label in labels)
    assert table(text.encode(encoding)).read_labels("city").tolist() == labels


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("row_count", [1, 8, 3000])
def test_read_labels_decodes_western_header_above_numbers(table, encoding, row_count):
    for name in ("größe", "año", "m²", "m³/h", "€", "£", "naïve", "Tromsø", "coração"):
        text = f"a;{name};y\r\n" + "0;1;-0,75\r\n" * row_count
        assert table(text.encode(encoding)).read_labels(name).tolist() == ["1"] * row_count


def test_read_labels_keeps_numeric_labels_distinct(table):
    assert table("v,y\n1.1,0\n1.10,1\n").read_labels("v").tolist() == ["1.1", "1.10"]


def test_read_labels_rejects_missing_target(table):
    with pytest.raises(InputError, match="line 3, column 'y': the label is missing"):
        table("x,y\n1,yes\n2,NA\n3,no\n").read_labels("y", allow_missing=False)


def test_split_columns_skips_ignored_default_target(table):
    assert table("a,y,id\n1,2,3\n").split_columns(ignored=["ID"]) == ([0], [1])


def test_read_table_reads_array_file(tmp_path):
    np.save(tmp_path / "points.npy", POINTS)
    assert read_table(tmp_path / "points.npy").read_points(NAMES).tolist() == POINTS


def test_read_labels_memory_follows_file_size(table):
    text = "note,y\n" + "a,1\n" * 20_000 + "b" * 4000 + ",2\n"
    tracemalloc.start()
    try:
        assert len(table(text).read_labels("note")[-1]) == 4000
        assert tracemalloc.get_traced_memory()[1] < 30e6  # fixed-width text would take 320 MB
    finally:
        tracemalloc.stop()
