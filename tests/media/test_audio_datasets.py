"""Audio training data from directories, a metadata table, parquet and the Hub, as spectrograms and as waveforms."""

import io
import zipfile

import numpy as np
import pytest
import torch
from datasets import Audio, Dataset, config

from diffusers_provenance import ProvenanceError
from diffusers_provenance.media.dataset import load_concept_dataset
from diffusers_provenance.media.dataset.waveforms import WaveformDataset

from ..helpers.audio import create_music, save_audio
from ..helpers.fake_hub import Repo


def test_a_table_and_parquet_are_equivalent_to_directories(tmp_path):
    names = ["drums", "harp", "organ"]
    files = [save_audio(tmp_path / "audio" / name / "0.wav", create_music(seed, 3)) for seed, name in enumerate(names)]
    (tmp_path / "metadata.csv").write_text("File Name;Genre\n" + "".join(f"{x};{x.parent.name}\n" for x in files))
    rows = {"audio": [{"bytes": file.read_bytes(), "path": None} for file in files], "genre": names}
    Dataset.from_dict(rows).cast_column("audio", Audio(decode=False)).to_parquet(tmp_path / "set.parquet")
    expected = load_concept_dataset(str(tmp_path / "audio"), "audio").load_batch([0, 1, 2], (400, 64))
    for name in ("metadata.csv", "set.parquet"):
        dataset = load_concept_dataset(str(tmp_path / name), "audio")
        assert dataset.concepts == names
        assert torch.equal(dataset.load_batch([0, 1, 2], (400, 64)), expected)


def test_a_silent_file_is_rejected(tmp_path):
    save_audio(tmp_path / "ana/quiet.wav", np.zeros((1, 9000), np.float32))
    dataset = load_concept_dataset(str(tmp_path), "audio")
    for view, size in [(dataset, (128, 64)), (WaveformDataset.from_dataset(dataset, 44_100), (4096,))]:
        with pytest.raises(ProvenanceError, match=r"quiet\.wav is silent"):
            view.check_readable(size)


def create_chirps(times, channel_count):
    return np.stack([0.1 * (k + 1) * np.sin(400 * (k + 1) * times**2) for k in range(channel_count)], dtype=np.float32)


@pytest.mark.parametrize(("rate", "channel_count"), [(44_100, 2), (48_000, 2), (8000, 1), (22_050, 3)])
def test_an_excerpt_has_the_rate_and_the_channels_of_the_model(rate, channel_count, tmp_path):
    save_audio(tmp_path / "ana/chirp.wav", create_chirps(np.arange(round(3.7 * rate)) / rate, channel_count), rate)
    dataset = WaveformDataset.from_dataset(load_concept_dataset(str(tmp_path), "audio"), 44_100)
    ((length,),) = dataset.check_readable((50_000,))
    assert length == pytest.approx(3.7 * 44_100, abs=1)
    expected = create_chirps(np.arange(length) / 44_100, channel_count)
    expected = expected if channel_count == 2 else expected.mean(axis=0, keepdims=True).repeat(2, axis=0)
    last = dataset.load_tensor(0, (50_000,), 2, crop_offset=1, quantize_offset=True)
    np.testing.assert_allclose(last[:, 500:-500], expected[:, 88_200:138_200][:, 500:-500], atol=2e-3)
    padded = dataset.load_tensor(0, (200_000,), 2)
    assert padded.shape == (2, 200_000)
    np.testing.assert_allclose(padded[:, : length - 500], expected[:, :-500], atol=2e-3)
    assert padded[:, length + 1000 :].abs().max() < 1e-5


def create_archive(names, content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture
def load_audiofolder(hub, tmp_path, monkeypatch):
    """Publish a data set, in which a content of `None` is a WAV file and a list is an archive of such files."""
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": False}
    settings |= {"HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}  # these query other hosts
    for name, value in settings.items():
        monkeypatch.setattr(config, name, value)
    wav = save_audio(tmp_path / "clip.wav", create_music(0, 0.3)).read_bytes()

    def load_audiofolder(contents, **options):
        files = {
            name: wav if x is None else create_archive(x, wav) if isinstance(x, list) else x.encode()
            for name, x in contents.items()
        }
        hub.repos["datasets/acme/music"] = Repo(False, [files])
        dataset = load_concept_dataset("acme/music", "audio", with_captions=True, cache_dir=str(tmp_path), **options)
        dataset.check_readable((8, 64))
        return sorted((*dataset.get_label(index), dataset.get_caption(index)) for index in range(len(dataset)))

    return load_audiofolder


CSV = "file_name,genre,caption\na.wav,jazz,slow\nb.wav,rock,fast\n"
JSONL = '{"audio_file_name": "clips/a.wav", "artist": "ana", "text": "slow"}\n'
CARD = """---
configs:
- {config_name: live, data_dir: live}
- {config_name: studio, data_dir: studio}
---
"""


@pytest.mark.parametrize(
    ("contents", "options", "expected"),
    [
        (
            dict.fromkeys(["data/train/jazz/a.wav", "data/train/rock/b.wav", "data/test/folk/c.wav"]),
            {"column": "audio"},
            [("jazz", ""), ("rock", "")],
        ),
        (
            {"train/metadata.csv": CSV, "train/a.wav": None, "train/b.wav": None},
            {"column": "audio"},
            [("jazz", "slow"), ("rock", "fast")],
        ),
        ({"metadata.jsonl": JSONL, "clips/a.wav": None}, {}, [("ana", "slow")]),
        (
            {"README.md": CARD, "live/jazz/a.wav": None, "studio/rock/b.wav": None},
            {"config_name": "studio"},
            [("rock", "")],
        ),
        ({"data.zip": ["music/jazz/a.wav", "music/rock/b.wav"]}, {}, [("jazz", ""), ("rock", "")]),
    ],
    ids=["classes", "csv", "jsonl", "configuration", "archive"],
)
def test_an_audiofolder_on_the_hub_is_read_without_torchcodec(contents, options, expected, load_audiofolder):
    assert load_audiofolder(contents, **options) == expected


def test_an_audiofolder_without_training_data_is_refused(load_audiofolder):
    with pytest.raises(ProvenanceError, match="acme/music: it has no split 'train', only 'test'"):
        load_audiofolder({"test/jazz/a.wav": None})
