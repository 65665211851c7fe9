"""Tables of weights, as spreadsheets and billing systems export them."""

from decimal import Decimal

import pytest

from diffusers_provenance import ProvenanceError
from diffusers_provenance.media.tables.file_weights import read_file_weights


def read_weights(directory, text, **columns):
    (directory / "table.csv").write_text(text, encoding="utf-8", newline="")
    return read_file_weights(directory / "table.csv", **columns)


@pytest.mark.parametrize(
    "text",
    [
        "file,weight\na.png,1234.5\nb.png,-2\n",
        "\ufeffSales, Q3\r\n\r\nDate,File Name,Revenue (USD)\r\n"
        '1/7,a.png,"$1,234.50"\r\n2/7,b.png,($2.00)\r\nTotal,,$1\r\n',
        "Path;Betrag\na.png;1.234,50 €\nb.png;-2,00 €\nb.png; -   € \nTotal;1.232,50 €\n",
        "output\tamount\na.png\t1\u202f234,5\nb.png\t\u22122\n",
        ",filename,clicks\n0,a.png,1e3\n1,b.png,-2.000\n2,a.png,234.5\n",
        'file,price\na.png,"$1,234"\na.png,$.50\nb.png,-$2\n',
        "file;royalty\na.png;CHF 1'234.50\nb.png;CHF -2\n",
    ],
)
def test_formats_give_the_same_weights(tmp_path, text):
    assert read_weights(tmp_path, text) == {"a.png": Decimal("1234.5"), "b.png": -2}


def test_columns_can_be_selected(tmp_path):
    text = "asset,gross,net\na.png,3,2\n"
    assert read_weights(tmp_path, text, file_column="Asset", weight_column="NET") == {"a.png": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,1\nb.png,2\n", "Add a header"),
        ("file,weight\n", "no rows"),
        ("file,gross,net\na.png,3,2\n", "--weight-column"),
        ("file,price,revenue\na.png,3,2\n", "several of the columns"),
        ("file,weight\na.png,1\n,2\n", "line 3: 'file' is empty"),
        ("file,weight\na.png,$1\nb.png,2 €\n", "mixes the units"),
        ("file;weight\na.png;1.5\nb.png;2,5\n", "mixes decimal points"),
        ("file;weight\na.png;1,234\n", "grouped thousands"),
        ("file;weight\na.png;1.234 €\n", "grouped thousands"),
        *((f"file;weight\na.png;1\nb.png;{x}\n", "line 3: .* not a number") for x in ("", "nan", "5k", "1.2.3", "1-2")),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, text, message):
    with pytest.raises(ProvenanceError, match=message):
        read_weights(tmp_path, text)
