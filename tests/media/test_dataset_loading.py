"""Loading a data set from each kind of source."""

import json
import pickle
import shutil
import sys

import datasets
import pytest
import torch
from PIL import Image

from diffusers_provenance import ProvenanceError
from diffusers_provenance.media.dataset import check_dataset_dependencies, load_concept_dataset

from ..helpers.images import create_photo

ROWS = [("ana/0.png", "ana"), ("ana/1.png", "ana"), ("bo/2.png", "bo")]


@pytest.fixture
def directory(tmp_path):
    for seed, (name, _) in enumerate(ROWS):
        (tmp_path / "art" / name).parent.mkdir(parents=True, exist_ok=True)
        create_photo(seed, (48, 32)).save(tmp_path / "art" / name)
    return tmp_path / "art"


def load_contents(source, **options):
    images = load_concept_dataset(str(source), **options)
    return [images.concepts[label] for label in images.labels], images.load_batch(range(len(images)), (16, 16)).tolist()


def write_parquet(directory, path, labels=(0, 0, 1), names=("ana", "bo"), damaged=None):
    cells = [
        {"bytes": b"junk" if name == damaged else (directory / name).read_bytes(), "path": name} for name, _ in ROWS
    ]
    features = datasets.Features(img=datasets.Image(decode=False), label=datasets.ClassLabel(names=list(names)))
    datasets.Dataset.from_dict({"img": cells, "label": list(labels)}, features).to_parquet(path)
    return path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,concept\nana/0.png,ana\nana/1.png,ana\nbo/2.png,bo\n"),
        (
            "Metadata.CSV",
            "\ufeffMy art;\r\n;\r\nFile Name; Artist\r\nana\\0.png; ana \r\n;\r\nana/1.png;ana\r\nbo/2.png;bo",
        ),
        ("metadata.jsonl", "\n\n".join(json.dumps({"file_name": file, "label": name}) for file, name in ROWS)),
    ],
)
def test_metadata_is_equivalent_to_directories(directory, name, text):
    expected = load_contents(directory)
    (directory / name).write_bytes(text.encode())
    assert load_contents(directory) == load_contents(directory / name) == expected


def test_parquet_and_saved_data_sets_are_equivalent_to_directories(directory, tmp_path):
    (tmp_path / "set" / "data").mkdir(parents=True)
    path = write_parquet(directory, tmp_path / "set" / "data" / "train-00000-of-00001.parquet")
    options = {"cache_dir": str(tmp_path / "cache")}
    assert load_contents(path, **options) == load_contents(tmp_path / "set", **options) == load_contents(directory)
    datasets.Dataset.from_parquet(str(path), **options).save_to_disk(tmp_path / "saved")
    assert load_contents(tmp_path / "saved") == load_contents(directory)


def test_a_data_set_is_pickled_for_a_worker_without_its_cache(directory, tmp_path):
    for source in (directory, write_parquet(directory, tmp_path / "a.parquet")):
        dataset = load_concept_dataset(str(source), cache_dir=tmp_path)
        dataset.check_readable((16, 16))
        data = pickle.dumps(dataset)
        assert b"torch" not in data  # each tensor would use a file descriptor
        assert torch.equal(pickle.loads(data).load_tensor(2, (16, 16)), dataset.load_tensor(2, (16, 16)))


def test_parquet_errors_name_their_cause(directory, tmp_path):
    def check_error(name, message, options=None, **changes):
        with pytest.raises(ProvenanceError, match=message):
            path = write_parquet(directory, tmp_path / f"{name}.parquet", **changes)
            load_concept_dataset(str(path), cache_dir=str(tmp_path / "cache"), **options or {}).check_readable((32, 32))

    check_error("a", "no column 'who'.*'img', 'label'", {"concept_column": "who"})
    check_error("b", "no column 'photo'", {"column": "photo"})
    check_error("c", "no images for the concept 'cy'", names=("ana", "bo", "cy"))
    check_error("d", "row 2 of .* must be a name", labels=(0, 1, -1))
    check_error("e", r"row 1 of .*ana/1\.png", damaged="ana/1.png")


def test_directory_errors_name_their_cause(directory):
    with pytest.raises(ProvenanceError, match="unknown concept 'eve'"):
        load_concept_dataset(str(directory), only=["ana", "eve"])
    (directory / "bo" / "bad.jpg").write_text("junk")
    with pytest.raises(ProvenanceError, match=r"bad\.jpg"):
        load_concept_dataset(str(directory)).check_readable((32, 32))
    (directory / "cy").mkdir()
    with pytest.raises(ProvenanceError, match="no images for the concept 'cy'"):
        load_concept_dataset(str(directory))
    assert load_contents(directory, only=["ANA"])[0] == ["ana", "ana"]
    shutil.copy(directory / "ana" / "0.png", directory / "loose.png")
    with pytest.raises(ProvenanceError, match=r"loose\.png"):
        load_concept_dataset(str(directory))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,concept\nana/0.png,ana", "no column 'file_name'"),
        ("file_name,label,artist\nana/0.png,x,y", "several of the columns"),
        ("file_name,concept\nana/0.png,ana\nana/1.png,", "line 3"),
        ("file_name,concept\nana/0.png,Lee, Ana", "more cells than columns"),
        ("file_name,concept\ngone.png,ana", r"gone\.png"),
    ],
)
def test_metadata_errors_name_their_cause(directory, text, message):
    (directory / "metadata.csv").write_text(text)
    with pytest.raises(ProvenanceError, match=message):
        load_concept_dataset(str(directory / "metadata.csv")).check_readable((32, 32))


def test_images_are_cropped_and_keep_their_aspect_ratio(directory):
    images = load_concept_dataset(str(directory))
    uncropped = images.load_tensor(0, (32, 48))
    assert torch.equal(images.load_tensor(0, (32, 32)), uncropped[..., 8:40])
    assert torch.equal(images.load_tensor(0, (32, 32), crop_offset=1), uncropped[..., 16:])


def test_an_image_may_have_several_concepts_and_a_caption(tmp_path):
    rows = [
        {"file_name": "0.png", "artist": ["ana", "bo"], "subject": "cat", "Text": " a cat "},
        {"file_name": "1.png", "artist": "Bo", "subject": None, "Text": ["first", "second"]},
    ]
    for row in rows:
        Image.new("RGB", (8, 8)).save(tmp_path / row["file_name"])
    (tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    images = load_concept_dataset(str(tmp_path), concept_column="artist, subject", with_captions=True)
    assert [[name.lower() for name in images.get_label(index)] for index in (0, 1)] == [["ana", "bo", "cat"], ["bo"]]
    assert [images.get_caption(index) for index in (0, 1)] == ["a cat", "first"]
    assert len(load_concept_dataset(str(tmp_path), concept_column="artist,subject", only=["cat"]).concepts) == 3


def test_a_caption_file_is_matched_by_stem(tmp_path):
    (tmp_path / "ana").mkdir()
    for name in ("one.png", "two.png"):
        Image.new("RGB", (8, 8)).save(tmp_path / "ana" / name)
    (tmp_path / "ana" / "two.TXT").write_text("\ufeffa café\r\n", encoding="utf-8")
    assert load_concept_dataset(str(tmp_path), with_captions=True).captions == ["", "a café"]


def test_only_parquet_needs_the_train_extra(directory, tmp_path, monkeypatch):
    path = str(write_parquet(directory, tmp_path / "a.parquet"))
    monkeypatch.setitem(sys.modules, "datasets", None)
    check_dataset_dependencies(str(directory), "image")
    assert len(load_concept_dataset(str(directory))) == 3
    for function in (check_dataset_dependencies, load_concept_dataset):
        with pytest.raises(ProvenanceError, match="'train' extra"):
            function(path, "image")


def test_the_concept_counts_are_logged(directory, caplog):
    caplog.set_level("INFO", "diffusers_provenance")
    load_concept_dataset(str(directory)).log_concept_counts()
    assert caplog.messages == ["3 images of 2 concepts:", "  ana  2", "  bo  1"]
