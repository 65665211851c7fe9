"""Training sets as Diffusers, `datasets` and kohya lay them out."""

import json

import datasets
import numpy as np
import pytest
from PIL import Image

from diffusers_provenance import ProvenanceError
from diffusers_provenance.media.dataset.loading import load_concept_dataset
from diffusers_provenance.media.tables.categorical import check_categorical


def write_layout(root, directories, with_metadata=False):
    """Two images in each directory. The metadata has captions and no concept column."""
    for directory in (root / name for name in directories.split()):
        directory.mkdir(parents=True, exist_ok=True)
        for index in range(2):
            Image.new("RGB", (9, 7)).save(directory / f"{index}.png")
        if with_metadata:
            rows = [json.dumps({"file_name": f"{index}.png", "text": "a photo"}) for index in range(2)]
            (directory / "metadata.jsonl").write_text("\n".join(rows))


def count_images(source, **options):
    return load_concept_dataset(str(source), **options).count_by_concept()


@pytest.mark.parametrize("with_metadata", [False, True])
@pytest.mark.parametrize(
    ("directories", "options", "expected_counts", "expected_warning"),
    [
        ("train/ana train/bo test/ana validation/cy val/cy", {}, {"ana": 2, "bo": 2}, "Excluded 6 files"),
        ("ana/train ana/Test bo/train", {}, {"ana": 2, "bo": 2}, "Excluded 2 files"),
        ("10_ana 3_ana 5_bo", {}, {"ana": 4, "bo": 2}, "'10_ana', '3_ana', '5_bo' are read as 'ana', 'bo'"),
        ("img/10_ana img/10_bo reg/1_person model/sample", {}, {"ana": 2, "bo": 2}, "Excluded 4 files"),
        ("data/train/ana data/train/bo data/test/bo", {}, {"ana": 2, "bo": 2}, "Excluded 2 files"),
        ("2024_spring 2025_fall", {}, {"2024_spring": 2, "2025_fall": 2}, ""),
        ("50_cent ana", {}, {"50_cent": 2, "ana": 2}, "'50_cent' is part of the concept name"),
        ("21_savage 50_cent", {}, {"savage": 2, "cent": 2}, "--literal_directory_names"),
        ("50_cent Reg", {"literal_directory_names": True}, {"50_cent": 2, "Reg": 2}, ""),
        ("car train", {}, {"car": 2, "train": 2}, ""),
        ("ana val", {}, {"ana": 2, "val": 2}, ""),
        (".", {"concept": "ana"}, {"ana": 2}, ""),
        ("train test", {"concept": "ana"}, {"ana": 2}, "Excluded 2 files"),
        ("oils inks", {"concept": "ana"}, {"ana": 4}, "replaces the labels 'inks', 'oils'"),
        (". bo", {"default_concept": "ana"}, {"ana": 2, "bo": 2}, ""),
    ],
)
def test_directories_name_the_concepts(
    tmp_path, caplog, directories, options, expected_counts, expected_warning, with_metadata
):
    write_layout(tmp_path, directories, with_metadata)
    dataset = load_concept_dataset(str(tmp_path), with_captions=True, **options)
    assert dataset.count_by_concept() == expected_counts
    assert dataset.get_caption(0) == ("a photo" if with_metadata else "")
    assert expected_warning in caplog.text


@pytest.mark.parametrize("with_metadata", [False, True])
@pytest.mark.parametrize(
    ("directories", "options", "message"),
    [
        (".", {}, "pass --concept NAME"),
        ("train test", {}, "pass --concept NAME"),
        ("images", {}, "pass --concept NAME"),
        ("train/ana extra/bo", {}, "may be a split or a concept"),
        ("ana bo", {"concept": "Ana"}, "also be credited with the files of 'bo'"),
        ("ana bo", {"concept": "cy", "only": ["ana"]}, "excludes --concepts"),
        ("test/ana", {}, "has no training data"),
    ],
)
def test_ambiguous_layouts_are_rejected(tmp_path, directories, options, message, with_metadata):
    write_layout(tmp_path, directories, with_metadata)
    with pytest.raises(ProvenanceError, match=message):
        load_concept_dataset(str(tmp_path), **options)


def test_files_missing_from_the_metadata_are_used_or_named(tmp_path, caplog):
    write_layout(tmp_path, "ana bo test")
    (tmp_path / "ana/metadata.csv").write_text("file_name,concept\n./0.png,ana\n")
    assert count_images(tmp_path) == {"ana": 2, "bo": 2}
    assert "Also using 3 files that no metadata lists" in caplog.text
    (tmp_path / "ana/metadata.csv").unlink()
    (tmp_path / "metadata.csv").write_text("file_name,artist\nana/0.png,cy\nana/1.png,di\ntest/0.png,\n")
    with pytest.raises(ProvenanceError, match=r"has no row for .*bo.0\.png"):
        count_images(tmp_path)
    assert count_images(tmp_path / "metadata.csv") == {"cy": 1, "di": 1}


def test_caption_files_are_read_with_or_without_metadata(tmp_path, caplog):
    write_layout(tmp_path, "ana bo")
    for name, text in {"ana/0.caption": "a fox", "ana/1.txt": "a cat", "ana/1.caption": "unused"}.items():
        (tmp_path / name).write_text(text)
    assert load_concept_dataset(str(tmp_path), with_captions=True).captions == ["a fox", "a cat", "", ""]
    assert "1.caption" in caplog.text
    (tmp_path / "bo/metadata.csv").write_text("file_name,text\n0.png,an owl\n")
    assert load_concept_dataset(str(tmp_path), with_captions=True).captions == ["an owl", "a fox", "a cat", ""]


def test_a_data_set_without_a_concept_column_takes_one_concept(tmp_path):
    write_layout(tmp_path, "files")
    columns = {"image": [str(tmp_path / "files/0.png")] * 3, "text": ["a fox"] * 3, "score": [0.3, 0.71, 0.9]}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "saved")
    assert count_images(tmp_path / "saved", concept="ana") == {"ana": 3}
    with pytest.raises(ProvenanceError, match="pass --concept NAME"):
        count_images(tmp_path / "saved")
    with pytest.raises(ProvenanceError, match="'score' is a continuous numeric column"):
        count_images(tmp_path / "saved", concept_column="score")


def test_a_concept_column_may_have_integer_codes_but_not_measurements(tmp_path):
    write_layout(tmp_path, ".")
    (tmp_path / "metadata.csv").write_text("file_name,style,score\n0.png,0,6.25\n1.png,1,4.5\n")
    assert count_images(tmp_path, concept_column="style") == {"0": 1, "1": 1}
    with pytest.raises(ProvenanceError, match=r"2 distinct values from 4\.5 to 6\.25"):
        count_images(tmp_path, concept_column="score")


def test_measurements_are_distinguished_from_class_codes():
    random = np.random.default_rng(0)
    identifiers = random.choice(random.integers(10**4, 10**6, 60), 900)
    categorical = [random.integers(10, size=40), random.integers(100, size=900), random.choice([0.5, 1.5], 40)]
    for column, cells in [*(("kind", cells) for cells in categorical), ("Artist ID", identifiers)]:
        check_categorical(cells, column, "table.csv", "--label_column")
    for cells in (random.normal(7, 0.4, 900).round(1), random.normal(300, 40, 900).round(), range(900)):
        with pytest.raises(ProvenanceError, match="continuous numeric column"):
            check_categorical(cells, "depth", "table.csv", "--label_column")


@pytest.mark.parametrize("is_circular", [False, True])
@pytest.mark.parametrize("name", ["ana/link.png", "link"])
def test_an_unreadable_symbolic_link_is_named(tmp_path, name, is_circular):
    write_layout(tmp_path, "ana")
    (tmp_path / name).symlink_to(tmp_path / (name if is_circular else "missing"))
    with pytest.raises(ProvenanceError, match=f"cannot read .*{name}"):
        load_concept_dataset(str(tmp_path)).check_readable((8, 8))
