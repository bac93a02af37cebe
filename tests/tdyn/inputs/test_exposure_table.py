"""Exposure tables, as users write them."""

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
    ],
)
def test_bad_exposure_tables_name_their_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_exposure(written(tmp_path, "e.csv", text))
