"""Directory scans, directory names and the operations of each `MediaType`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from diffusers_provenance import ProvenanceError
from diffusers_provenance.media.files import decode_directory_name, encode_directory_name, list_files
from diffusers_provenance.media.media_types import MEDIA_TYPES

from ..helpers.audio import create_music, save_audio
from ..helpers.images import create_photo


@given(st.text(alphabet="a/\\.%2Fé: ", min_size=1))
def test_any_concept_has_a_safe_directory_name(concept):
    directory = encode_directory_name(concept)
    assert decode_directory_name(directory) == concept
    assert not directory.startswith(".")
    assert not set(directory) & set("/\\:")


def test_system_files_and_circular_links_are_skipped(tmp_path):
    for name in ("a/x.PNG", "a/.DS_Store", "a/Thumbs.db", "__MACOSX/a/y.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert list_files(tmp_path) == [tmp_path / "a" / "x.PNG"]


def save_sample(modality, path, seed):
    if modality == "audio":
        return save_audio(path, np.round(create_music(seed, 0.5) * 32768) / 32768, codec="pcm", bits=16)
    create_photo(seed, (24, 16)).save(path)
    return path


@pytest.mark.parametrize(
    ("modality", "suffix", "other_suffix"), [("image", ".png", ".BMP"), ("audio", ".wav", ".FLAC")]
)
def test_content_is_identified_regardless_of_its_container(tmp_path, modality, suffix, other_suffix):
    media_type = MEDIA_TYPES[modality]
    original = save_sample(modality, tmp_path / f"original{suffix}", 0)
    copy = save_sample(modality, tmp_path / f"copy{other_suffix}", 0)
    different = save_sample(modality, tmp_path / f"different{suffix}", 1)
    assert [name for name, other_type in MEDIA_TYPES.items() if other_type.matches(copy)] == [modality]
    assert media_type.hash_content(original) == media_type.hash_content(copy) != media_type.hash_content(different)
    assert [media_type.have_same_content(original, path) for path in (copy, different)] == [True, False]
    assert media_type.get_output_format(suffix) != media_type.get_output_format(other_suffix)
    with pytest.raises(ProvenanceError, match=r"cannot write .*'\.txt'"):
        media_type.get_output_format(".txt")
