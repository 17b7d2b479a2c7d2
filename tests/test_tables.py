import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcpar as hp
from hpcpar.io import series


@given(
    st.sampled_from([",", ", ", ";", "; ", "\t", "\t\t", "   ", "|"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["", "\ufeff", "# note\n", "Harbor 3, May 2011\n\ntime (s){0}level\n", '"t"{0}"h"\n']),
    st.booleans(),
    st.booleans(),
)
def test_a_series_as_people_save_it(tmp_path_factory, separator, end, title, commas, quoted):
    rows = [["0", "-1.25"], ["0.5", "1e-3"], ["2", "7"]]
    cells = [[cell.replace(".", ",") if commas and "," not in separator else cell for cell in row] for row in rows]
    lines = [separator.join(f'"{cell}"' if quoted else cell for cell in row) for row in cells]
    path = tmp_path_factory.getbasetemp() / "series.txt"
    path.write_bytes((title.format(separator) + "\n".join(lines)).replace("\n", end).encode())
    np.testing.assert_equal(tuple(series.read(path)), ([0, 0.5, 2], [-1.25, 1e-3, 7]))


def test_time_comes_second_and_remarks_follow(tmp_path):
    (path := tmp_path / "a.csv").write_text("level,Time (min),remarks\n1,0,calm\n2,1,\n3,2,rough sea\n")
    np.testing.assert_equal(tuple(series.read(path)), ([0, 60, 120], [1, 2, 3]))


def test_columns_units_gaps_and_integrals(tmp_path):
    (path := tmp_path / "a.csv").write_text("Time (h),A,B\n0,1,\n1,1,2\n,,\n1,,4\n2,3,0\n")
    found = series.read(path, "b")
    np.testing.assert_equal(tuple(found), ([3600, 3600, 7200], [2, 4, 0]))
    assert (found.at(0), found.at(5400), found.integral(0, 1e9), found.integral(5400, 7200)) == (0, 2, 7200, 1800)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no grid or table"),
        ("0 1\n", "at least two rows"),
        ("0 1 2\n1 2 3\n", "has 3 columns; choose one"),
        ("0 1\n2 1\n1 1\n", "1 follows 2"),
        ("t h\n0 1\n1 x\n", "line 3: 'x' is not a number"),
        ("t,h\n0,n/a\n1,2\n2,3\n", "line 2: 'n/a' is not a number"),
        ("0 1\n1\n", "line 2: 1 values"),
        ("0\t1\n1,500\t2\n", "decimal, or for thousands"),
    ],
)
def test_refusals(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(hp.InputError, match=message):
        series.read(tmp_path / "a.txt")
