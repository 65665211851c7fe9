"""Concept lists, metadata tables and numeric tables as people write them."""

import pytest

from diffusers_provenance import ProvenanceError
from diffusers_provenance.media.tables.concept_lists import read_concepts
from diffusers_provenance.media.tables.delimited import read_rows
from diffusers_provenance.media.tables.numeric import read_table


@pytest.mark.parametrize(
    ("name", "text", "expected_owner"),
    [
        ("c.csv", "Concept\nana\nbo\n", None),
        ("c.txt", "Artists:\nana\nbo", None),
        ("c.txt", "artist,owner\nana,Studio\nbo,\n", "Studio"),
        ("c.csv", 'Name;Rights holder;#email\nana;"Studio" ;a@example.org\nbo;;\n', "Studio"),
        ("c.csv", ",name,owner\n0,ana,Artist\n1,bo,\n", "Artist"),
        ("c.csv", 'name,owner,licence\nana,"A, ""B""","Line one\nline two"\nbo\n', 'A, "B"'),
        ("c.json", '[\n "ana",\n "bo"\n]', None),
        ("c.txt", '{"concepts": [{"name": "ana", "owner": "Studio"}, "bo"]}', "Studio"),
        ("c.jsonl", '{"artist": "ana", "owner": "Studio"}\n{"artist": "bo", "owner": null}\n', "Studio"),
    ],
)
def test_unambiguous_concept_files_are_read(tmp_path, name, text, expected_owner):
    (tmp_path / name).write_text(text)
    concepts = read_concepts(tmp_path / name)
    assert [(concept["name"], concept["owner"]) for concept in concepts] == [("ana", expected_owner), ("bo", None)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.csv", 'name,owner\nana,"Studio\nbo,x\ncy,y\n', "line 2: a quote"),
        ("c.csv", 'name,owner\nana,"Studio\nbo,x\ncy,"Y, Inc."\ndi,z\n', "line 2: a quote"),
        ("c.csv", 'name,owner\nana,"Studio\nbo,Records 12"\ncy,y\n', "line 2: a quote is only closed in line 3"),
        ("c.csv", 'name,owner\nana,x\nbo,"Studio', "line 3: a quote"),
        ("c.csv", 'ana\n"bo\ncy\n', "line 2: a quote"),
        ("c.csv", "name,Payee\nana,Studio\n", "column 'Payee' is unknown"),
        ("c.csv", "name,,owner\nana,x,y\n", "'column 2' is unknown"),
        ("c.csv", "concept,artist\ncats,ana\n", "could both be the name"),
        ("c.csv", "Style\nink\n", "line 1: 'Style' may be a header"),
        ("c.txt", "title,owner\nana,Studio\n", "no column 'name'"),
        ("c.json", '[\n"ana",\n"bo"', "line 3: invalid JSON"),
        ("c.json", '{"ana": "Studio"}', "column 'ana' is unknown"),
        ("c.csv", "```csv\nname\nana\n```\n", "code fence"),
        ("c.yaml", "- ana\n- bo\n", "not supported"),
    ],
)
def test_ambiguous_concept_files_are_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ProvenanceError, match=message):
        read_concepts(tmp_path / name)


def test_a_multiline_caption_is_distinguished_from_an_unclosed_quote(tmp_path):
    (path := tmp_path / "metadata.csv").write_text('file_name,text\n0.png,"a cat\nsitting, happy"\n1.png,a dog\n')
    assert [row["text"] for _, row in read_rows(path, "file_name")] == ["a cat\nsitting, happy", "a dog"]
    path.write_text('file_name,text\n0.png,"a cat\n1.png,a dog, 12"\n2.png,a fox\n')
    with pytest.raises(ProvenanceError, match="line 2"):
        read_rows(path, "file_name")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.txt", "Lee, Ana\n\n  bo \r\n"),
        ("c.csv", '"Lee, Ana"\nbo\n'),
        ("c.csv", 'name\n"Lee, Ana"\nbo\n'),
        ("c.csv", "\ufeffOur artists;;\r\n\r\nid; NAME ;License\r\n1;Lee, Ana;MIT\r\n;;\r\n2;bo;\r\n"),
        ("c.txt", "owner\tname\nx\tLee, Ana\ny\tbo\n"),
    ],
)
def test_concept_lists_are_read_in_common_export_formats(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert [concept["name"] for concept in read_concepts(tmp_path / name)] == ["Lee, Ana", "bo"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"title,owner\nana,x", "no column 'name'"),
        ("name\nZoë".encode("utf-16"), "UTF-8"),
        (b"name,url\n,x", "line 2"),
    ],
)
def test_ambiguous_concept_lists_are_refused(tmp_path, data, message):
    (tmp_path / "c.csv").write_bytes(data)
    with pytest.raises(ProvenanceError, match=message):
        read_concepts(tmp_path / "c.csv")


@pytest.mark.parametrize(
    ("text", "expected_columns"),
    [
        ("Survey;\n\na;b\ng;kg\n0,5;2\n1,5;3\na;b\n2,5;4\nTotal;9\n", ["a", "b"]),
        (",a,2024\n0,0.5,2\n1,1.5,3\n2,2.5,4\n", ["a", "2024"]),
        ("0.5\t2\n1.5\t3\n2.5\t4", ["x1", "x2"]),
    ],
)
def test_numeric_tables_are_read_without_titles_units_and_totals(tmp_path, text, expected_columns):
    (tmp_path / "t.csv").write_text(text)
    table = read_table(tmp_path / "t.csv")
    assert list(table.columns) == expected_columns
    assert table.parse_numbers(expected_columns).tolist() == [[0.5, 2], [1.5, 3], [2.5, 4]]


def test_a_numeric_table_with_only_a_summary_row_is_an_error(tmp_path):
    (tmp_path / "t.csv").write_text("a,b,c\nTotal,1,2\n")
    with pytest.raises(ProvenanceError, match="has no rows"):
        read_table(tmp_path / "t.csv")


@pytest.mark.parametrize("read", [read_concepts, read_table, lambda path: read_rows(path, "name")])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,id\nana,1\nbo,2,3\n", "line 3: more cells than columns"),
        ("name,id,ID\nana,1,2\n", "more than one column 'id'"),
        ('name,id\nana,1\n"bo,2\n', "line 3: a quote is not closed"),
    ],
)
def test_every_kind_of_table_has_the_same_syntax_errors(tmp_path, read, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ProvenanceError, match=message):
        read(tmp_path / "t.csv")
