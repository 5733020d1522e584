import re

import numpy as np
import pytest

from ap2serve.errors import DataError
from ap2serve.tables.table import CsvTable
from ap2zoo.tables.reading import training_rows


def training(tmp_path, text, encoding="utf-8", ignored=(), categories=(), total_rows=None):
    (path := tmp_path / "table.csv").write_text(text, encoding, newline="")
    return training_rows(CsvTable(path, ["sale price"]), ["sale price"], ignored, categories, total_rows)


def table_of(**columns):
    columns["sale price"] = [100 + 7 * row % 13 for row in range(len(next(iter(columns.values()))))]
    return "".join(",".join(map(str, row)) + "\n" for row in [columns, *zip(*columns.values(), strict=True)])


def read(tmp_path, text, encoding="utf-8"):
    rows = training(tmp_path, text, encoding)[2]
    return np.hstack([rows.inputs, rows.targets]).tolist()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "größe,sale price\n1.5,1200\n-2,3",
        "Sale_Price , größe\r\n1.2e3, +1.5\r\n\r\n,\r\n3, -2\r\n",
        "sep=;\nSale price;\n\ngröße;sale price;\n1,5;1.200;\n-2;3;\n",
        'größe,sale price\n1.5,"1,200"\n−2,3\n',
        "größe\tsale price\n1,5\t1\u00a0200\ngröße\tsale price\n-2\t3\n",
        ",größe,sale price\n0,1.5,1200\n1,-2,3\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == [[1.5, 1200], [-2, 3]]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("a,price\n1,2\n", "no column 'sale price'.*'a', 'price'"),
        ("a,sale price\n", "no rows"),
        ("a,a,sale price\n1,2,3\n", "2 columns called 'a'"),
        ("a,sale price\n1,2\n3\n", "line 3, column 'sale price': the cell is empty"),
        ("a,sale price\nnan,2\n", "column 'a': every cell is empty"),
        ("a,sale price\n1,2\n1_0,2\n", "'1_0' is not a plain number"),
        ("a,sale price\n1e39,2\n", "too large"),
        ("a,sale price\n1,5,2\n", "line 2: there are more cells"),
        ("a;sale price\n1;1.200\n", "decimals or thousands"),
        ('a,sale price\n1,"1,200"\n', "decimals or thousands"),
        ("a;sale price\n1,5;2.5\n", "one decimal mark"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_place(tmp_path, text, words):
    with pytest.raises(DataError, match=words):
        read(tmp_path, text)


def test_text_truths_and_gaps_are_read(tmp_path):
    text = table_of(
        side=["west", "East", "", "East ", "East"],
        lift=["TRUE", "false", 1, 0, "True"],
        age=[3, "NA", 5, "", "?"],
    )
    (side, lift, age), _, rows = training(tmp_path, text)
    assert (side.categories, lift.categories, age.categories) == (("East", "west"), (), ())
    assert [column.may_be_empty for column in (side, lift, age)] == [True, False, True]
    nan = np.nan
    np.testing.assert_array_equal(rows.inputs.T, [[1, 0, nan, 0, 0], [1, 0, 1, 0, 1], [3, nan, 5, nan, nan]])


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ([*range(39), "12o"], "line 41, column 'a': '12o' is not a plain number"),
        ([1, 2, 3] * 13 + ["l"], "'l' is not a plain number"),
        ([True, False] * 19 + [True, "Ture"], "'Ture' is neither True nor False"),
        ([*range(15), *["unknown"] * 25], "'unknown' is not a plain number"),
        ([f"{n % 15} kg" for n in range(40)], "'0 kg' is not a plain number"),
        ([f"${n % 15}" for n in range(40)], "30 more faults"),
        ([f"2024-01-{n % 15 + 1:02}" for n in range(40)], "'2024-01-01' is not a plain number"),
        ([f"H-{n}" for n in range(40)], "looks like an identifier"),
    ],
)
def test_a_column_does_not_become_categories_unasked(tmp_path, cells, words):
    with pytest.raises(DataError, match=words):
        training(tmp_path, table_of(a=cells))
    (column,), _, _ = training(tmp_path, table_of(a=cells), categories=["A"])
    assert set(column.categories) == set(map(str, cells))


def test_too_many_categories_are_refused_even_when_asked_for(tmp_path):
    with pytest.raises(DataError, match="the limit is 1000 categories"):
        training(tmp_path, table_of(a=range(1001)), categories=["a"])


def test_one_run_names_every_fault(tmp_path):
    text = (
        table_of(id=[f"H{n}" for n in range(30)], a=["x", *range(29)], b=[*[2] * 29, "y"])
        + "H,1,2,\nJ,1,2,3,4\n"
    )
    with pytest.raises(DataError) as refusal:
        training(tmp_path, text, ignored=["street"])
    places = [
        "'street'",
        "column 'id'",
        "line 2, column 'a'",
        "line 31, column 'b'",
        "line 32, column 'sale",
        "line 33",
    ]
    assert [place for place in ["6 faults", *places] if place not in str(refusal.value)] == []


BODY = [f"{'NS'[n % 2]},{'Good' if n % 3 else 'Average'},{50 + n % 7},{100 + n}" for n in range(20)]
SUMS = f"{sum(50 + n % 7 for n in range(20))},{sum(range(100, 120))}"


@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        (BODY, []),
        ([*BODY, f"Total,,{SUMS}"], [22]),
        ([*BODY, f",,{SUMS}"], [22]),
        ([*BODY, ",,,2190"], [22]),
        ([*BODY, ",,Summe:,2190"], [22]),
        ([f",,{SUMS}", *BODY], [2]),
        ([*BODY, "Mean,,53,109.5", f",,{SUMS}"], [22, 23]),
        ([*BODY[:5], "N total,,,510", *BODY[5:], "S total,,,1680", "Grand Total,,,2190"], [7, 23, 24]),
    ],
)
def test_totals_are_named_and_leave_no_trace(tmp_path, caplog, rows, lines):
    clean = training(tmp_path, "\n".join(["side,state,area,sale price", *BODY]))
    inputs, _, found = training(tmp_path, "\n".join(["side,state,area,sale price", *rows]))
    assert (inputs, found.inputs.tolist(), len(found)) == (clean[0], clean[2].inputs.tolist(), 20)
    assert [int(line) for line in re.findall(r"line (\d+) is a total", caplog.text)] == lines


@pytest.mark.parametrize("last", ["Total,Good,51,104", "Mean,Good,56,118", "N,Good,51,2190"])
def test_a_label_or_a_sum_alone_drops_no_row(tmp_path, last):
    text = "\n".join(["side,state,area,sale price", *BODY, last])
    with pytest.raises(DataError, match=r"line 22: .*--total-rows"):
        training(tmp_path, text)
    assert [len(training(tmp_path, text, total_rows=choice)[2]) for choice in ("drop", "keep")] == [20, 21]


def test_only_a_slip_joins_another_category_unasked(tmp_path):
    assert training(tmp_path, table_of(a=[*["east"] * 5, "EAST", "west"]))[0][0].categories == (
        "east",
        "west",
    )
    text = table_of(a=["Co", "Co", "CO", "Ni"])
    with pytest.raises(DataError, match="'Co' and 'CO' could be one category or two"):
        training(tmp_path, text)
    assert training(tmp_path, text, categories=["a"])[0][0].categories == ("Co", "Ni")


@pytest.mark.parametrize("slip", ["north east.", "north-east", "north east\0"])
def test_a_slip_of_punctuation_is_no_category_unasked(tmp_path, slip):
    text = table_of(a=[*["north east"] * 9, slip, "A", "A-", "A+"])
    with pytest.raises(DataError, match=r"a fault:\n.*'north east' and .* could be one category or two"):
        training(tmp_path, text)
    assert len(training(tmp_path, text, categories=["a"])[0][0].categories) == 5
    assert len(training(tmp_path, text.replace(slip, "north east"))[0][0].categories) == 4


@pytest.mark.parametrize("name", ["Id", "house_id", "PassengerId", "Unnamed: 0"])
def test_row_numbers_are_no_input(tmp_path, name):
    with pytest.raises(DataError, match="looks like an identifier"):
        training(tmp_path, table_of(**{name: range(20)}))
    assert len(training(tmp_path, table_of(paid=range(20)))[2]) == 20
