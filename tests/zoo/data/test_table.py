import numpy as np
import pytest

from ap2serve.errors import DataError
from ap2zoo.data.table import Table


def read(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "table.csv").write_text(text, encoding, newline="")
    table = Table(path, ["sale price"])
    rows = table.rows(table.names_besides(["sale price"]), ["sale price"])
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
        ("a,sale price\nnan,2\n", "line 2, column 'a': 'nan' is not a plain number"),
        ("a,sale price\n1_0,2\n", "'1_0' is not a plain number"),
        ("a,sale price\n1e39,2\n", "too large"),
        ("a,sale price\n1,5,2\n", "line 2 has more cells"),
        ("a;sale price\n1;1.200\n", "decimals or thousands"),
        ('a,sale price\n1,"1,200"\n', "decimals or thousands"),
        ("a;sale price\n1,5;2.5\n", "one decimal mark"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_place(tmp_path, text, words):
    with pytest.raises(DataError, match=words):
        read(tmp_path, text)
