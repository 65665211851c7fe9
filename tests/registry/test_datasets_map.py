"""A registry inside `datasets.Dataset.map`."""

import pickle
import tempfile

import datasets
import pyarrow as pa
import pytest
from datasets.fingerprint import Hasher
from datasets.utils import _dill

from diffusers_provenance import ProvenanceError, Registry

from ..helpers.audio import create_audio_registry, create_music, save_audio
from ..helpers.images import create_image_registry, create_photo, get_names, read_tree
from ..helpers.stored_formats import FORMAT_1


def list_key_forms(registry):
    return [form for x in registry._keys.entries for form in (x.key.secret, x.key.secret.hex().encode())]


@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork")
@pytest.mark.usefixtures("two_threads")
def test_workers_mark_and_attribute_without_storing_the_key(registry, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    paths = [str(tmp_path / f"{seed}.jpg") for seed in range(3)]
    for seed, path in enumerate(paths):
        create_photo(seed, (213, 167)).save(path)
    columns = {"image": paths, "file": paths, "concept": ["ana", "bo", "cy"]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    dataset.cast_column("file", datasets.Image(decode=False)).save_to_disk(tmp_path / "cache")
    dataset = datasets.load_from_disk(tmp_path / "cache")

    def mark_rows(batch):
        return {column: registry.mark_batch(batch[column], batch["concept"]) for column in ("image", "file")}

    def attribute_rows(batch):
        columns = ("image", "file")
        return {f"{x}_names": [",".join(get_names(result)) for result in registry.attribute(batch[x])] for x in columns}

    assert registry.attribute(paths[0]).verdict == "not-found"  # starts OpenMP's threads before the fork
    marked = dataset.map(mark_rows, batched=True, num_proc=2)
    results = marked.map(attribute_rows, batched=True, num_proc=2)
    assert results["image_names"] == results["file_names"] == ["ana", "bo", "cy"]
    assert marked[0]["file"]["bytes"].startswith(b"\xff\xd8")
    files = read_tree(tmp_path)
    assert sum(path.name.startswith("cache-") for path in files) == 4
    assert not [path for path, data in files.items() if any(key in data for key in list_key_forms(registry))]


def test_the_fingerprint_follows_the_key_and_the_codebook_without_containing_the_key(registry):
    fingerprints = [Hasher.hash(registry)]
    registry.attribute(create_photo(0, (32, 32)))
    assert Hasher.hash(registry) == Hasher.hash(create_image_registry()) == fingerprints[0]
    for change in (lambda: registry.add(["di"]), lambda: registry.update("ana", revoke=True), registry.rotate_key):
        change()
        fingerprints.append(Hasher.hash(registry))
    fingerprints += map(
        Hasher.hash, [registry.with_key(registry.codebook.key_fingerprints[0]), create_image_registry(seed=1)]
    )
    assert len(set(fingerprints)) == 6
    assert not any(key in _dill.dumps(registry) for key in list_key_forms(registry))


@pytest.mark.parametrize("secret_file", sorted(FORMAT_1.parent.rglob("secret.json")), ids=lambda x: x.parent.name)
def test_every_stored_registry_can_be_pickled(secret_file):
    registry = Registry.from_pretrained(secret_file.parent)
    assert pickle.loads(pickle.dumps(registry)).to_bytes() == registry.to_bytes()


def test_audio_cells_are_marked_without_a_decoder(tmp_path):
    registry, content = create_audio_registry(), save_audio(tmp_path / "a.flac", create_music(0, 3.1)).read_bytes()
    cells = pa.array([{"bytes": content, "path": None}], datasets.Audio.pa_type)
    dataset = datasets.Dataset(pa.table({"audio": cells})).cast_column("audio", datasets.Audio(decode=False))
    marked = dataset.map(lambda batch: {"audio": registry.mark(batch["audio"], "bo")}, batched=True)
    assert get_names(registry.attribute(marked[0]["audio"])) == ["bo"]
    with pytest.raises(ProvenanceError, match=r"^item 1: "):
        registry.mark([marked[0]["audio"], None], "bo")
