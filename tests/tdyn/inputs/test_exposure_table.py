"""Exposure tables, as users write them."""

import gzip
import lzma

import numpy as np
import pytest

from tdyn import InputError
from tdyn.inputs.exposure.csv_file import read_exposure
from tests.conftest import written


@pytest.mark.parametrize(
    "text",
    [
        'step,tokens,lr\n500,"1,500,000",0.5\n"1,000","3,000,000",0.5',
        "step;tokens;lr\n500;1.500.000;0,5\n1.000;3.000.000;0,5",
        "step;tokens;lr\n500;1\u202f500\u202f000;0,5\n1 000;3'000'000;0,5",
        "step;tokens;lr\n500,000;1,5E+06;0,500\n1000,000;3E+06;0,500",
    ],
)
def test_digits_may_be_grouped(text, tmp_path):
    table = read_exposure(written(tmp_path, "e.csv", text)).table
    assert table.to_numpy().tolist() == [[500, 1.5e6, 0.5], [1000, 3e6, 0.5]]


@pytest.mark.parametrize(
    ("cells", "tokens"), [(["1.049e9", "2.097e9"], [1.049e9, 2.097e9]), (["0.524", "1.049"], [0.524, 1.049])]
)
def test_a_decimal_point_is_not_taken_for_grouping(cells, tokens, tmp_path):
    path = written(tmp_path, "e.csv", "step,tokens\n1,{}\n2,{}".format(*cells))
    assert read_exposure(path).table["tokens"].tolist() == tokens


@pytest.mark.parametrize(
    "text",
    [
        "step,learning_rate,a,b\n10,0.1,1,0\n20,0.3,0.5,0.5\n",
        '\ufeff"Step"; LR ;A;B;\r\n\r\n20;3e-1;0.5;0.5;\r\n10;0.1;1;0;\r\n;;;;\r\n',
        "Run 7, as planned\n\nSteps;Learning rate;A;B\n10;0,1;1;0\n20;3,0E-01;0,5;0,5\n",
        "sep=;\nstep;lr;a;b\n10;0,1;100 %;0 %\n20;0,3;50,0%;50,0%\n",
        'step,lr,a (%),b (%)\n10,"0,1",100,0\n20,"0,3",50,50\n',
        "global_step\tlr\ta\tb\n10.000\t0.100\t100\t0\n20.000\t0.300\t50\t50\n",
    ],
)
def test_exposure_sums_the_learning_rate(text, tmp_path):
    exposure = read_exposure(written(tmp_path, "e.csv", text))
    np.testing.assert_allclose(exposure.clock([0, 10, 15, 30]), [0, 1, 2.5, 7])
    np.testing.assert_allclose(exposure.clock_by_domain([20], ["B", "absent"]), [[1.5, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tokens\n5", "needs a header with a column `step`"),
        ("step,learning_rate\n1,0.1\n2,", "line 3: learning_rate"),
        ("step,a,b\n1,half,half", "a is 'half'"),
        ("step,lr\n1,0,5", "line 2 has more cells than the header"),
        ("step;tokens\n1.000;5\n2.000;6", "step is '1.000'"),
        ("step,lr,learning_rate\n1,1,1", "needs a name of its own"),
        ("step,tokens\n1,9\n2,5", "step 2 has fewer tokens"),
        ("step,loss\n1,3.2", r"domain shares \(loss\) that do not add up to 1"),
        ("step\n1\n1", "step 1 has two rows"),
        ("step,lr,a,epoch\n10,0.1,0.7,1", r"domain shares \(a\) that do not add up to 1"),
        ("step,tokens\n1,64\n2,64\n3,64", "running total"),
        ("step,tokens\n1,64\n2,64\n3,64\n4,64\n5,128", "running total"),
        ("step,tokens\n10,640\n30,1280\n70,2560", "running total"),
        ("step,tokens\n0,9000\n10,9640", "9,000 tokens at step 0"),
        ("step,a,b\n0,1,0\n500,0,1\n900,0,1", "step 0, whose mix would be dropped"),
        ("step,lr\n0,0.1\n500,0.01\n900,0.001", "step 0, whose learning rate would be dropped"),
        ("step,lr\n0,0\n100,0.1\n900,0", "step 0, whose learning rate would be dropped"),
    ],
)
def test_bad_exposure_tables_name_their_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_exposure(written(tmp_path, "e.csv", text))


@pytest.mark.parametrize("zero", ["0,0,0,0,0", "0,0,0,1,0", "0,64,0.1,1,0", "0,,,,"])
def test_a_row_of_step_zero_that_adds_nothing_is_dropped_in_silence(zero, tmp_path, caplog):
    exposure = read_exposure(written(tmp_path, "e.csv", f"step,tokens,lr,a,b\n{zero}\n10,640,0.1,1,0\n20,1280,0.3,0,1"))
    assert exposure.clock([10, 20]) == pytest.approx([1, 4])
    assert not caplog.text


@pytest.mark.parametrize("spacing", [1, 50])
def test_a_loop_may_log_its_rate_from_step_zero(spacing, tmp_path):
    rows = "".join(f"{step},{1 - step / 1000}\n" for step in range(0, 1001, spacing))
    assert read_exposure(written(tmp_path, "e.csv", "step,lr\n" + rows)).clock([1000]) == pytest.approx(500, rel=0.005)


def test_rounded_totals_may_stand_still(tmp_path):
    rows = "".join(f"{step},{step / 15:.0f}\n" for step in range(10, 301, 10))
    assert read_exposure(written(tmp_path, "e.csv", "step,tokens\n" + rows)).clock([300]) == [20]


def test_remarks_leave_a_table_as_it_is_and_a_domain_may_have_any_name(tmp_path):
    exposure = read_exposure(written(tmp_path, "e.csv", "step,lr,notes\n10,0.1,warm\n20,0.3,"))
    assert exposure.clock([10, 20]) == pytest.approx([1, 4])
    assert read_exposure(written(tmp_path, "e.csv", "step,time,web/en\n10,0.01,0.99")).domains == ["time", "web/en"]


def test_a_misspelt_domain_is_refused_and_an_untrained_one_is_not(tmp_path, caplog):
    exposure = read_exposure(written(tmp_path, "e.csv", "step,englsh,code\n10,0.5,0.5"))
    with pytest.raises(InputError, match="'englsh', but the probe's domain is 'English'"):
        exposure.check_domains(["English", "code"])
    exposure.check_domains(["german", "Code"])
    assert "no column 'german'" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("e.csv.xz", lzma.compress(b"step\n1\n" * 99)[:30] + bytes(60)),
        ("e.csv.gz", gzip.compress(b"step\n1\n", mtime=0)[:10] + b"\xff" * 30),
        ("e.csv.zip", b"step\n1\n"),
        ("e.csv.zip", b"PK\x05\x06" + bytes(18)),
    ],
    ids=["xz", "gz", "no zip", "empty zip"],
)
def test_a_damaged_archive_is_refused(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match="cannot unpack the exposure table"):
        read_exposure(tmp_path / name)
