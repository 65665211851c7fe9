"""File objects and iterators as inputs, and the index in an item's error."""

import io
import os

import pytest

from diffusers_provenance import ProvenanceError
from diffusers_provenance.core import UnreadableFile
from diffusers_provenance.registry import sources

from ..helpers.images import create_image_registry, create_photo, get_names


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    for name in ("ana", "bo"):
        create_image_registry().mark(create_photo(0, (64, 64)), name).save(directory / f"{name}.png")
    return [directory / "ana.png", directory / "bo.png"]


def test_a_file_object_is_read_from_its_start(registry, paths):
    (buffer := io.BytesIO()).write(data := paths[0].read_bytes())
    read_end, write_end = os.pipe()
    os.write(write_end, data)
    os.close(write_end)
    with os.fdopen(read_end, "rb") as pipe:
        assert [get_names(registry.attribute(x)) for x in (buffer, pipe, bytearray(data))] == [["ana"]] * 3
    assert buffer.tell() == len(data)
    assert get_names(registry.audit(buffer)) == ["ana"]


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("method", ["attribute", "attribute_batch"])
def test_a_generator_may_close_each_file(registry, paths, method):
    def open_files():
        for path in paths * 2:
            with path.open("rb") as file:
                yield file

    assert list(map(get_names, getattr(registry, method)(open_files()))) == [["ana"], ["bo"]] * 2
    assert getattr(registry, method)(iter([])) == []


@pytest.mark.parametrize("method", ["attribute", "attribute_batch"])
@pytest.mark.parametrize(
    ("item", "message"),
    [(b"text", ""), ("absent.png", "absent.png"), (None, "NoneType"), (io.StringIO("text"), "binary mode")],
)
def test_an_error_names_the_index_of_its_item(registry, paths, method, item, message):
    with pytest.raises(ProvenanceError, match=f"^item 1: .*{message}"):
        getattr(registry, method)([paths[0], item, paths[1]])


def test_a_closed_or_oversized_file_object_is_refused(registry, monkeypatch):
    monkeypatch.setattr(sources, "MAX_FILE_OBJECT_BYTES", 10)
    with io.BytesIO(bytes(11)) as file, pytest.raises(UnreadableFile, match="limit of 10 bytes"):
        registry.attribute(file)
    with pytest.raises(UnreadableFile, match="closed file"):
        registry.attribute(file)
