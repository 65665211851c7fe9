from types import SimpleNamespace

import pytest

from diffusers_provenance import Concept, OutputLog
from diffusers_provenance.app.catalog import RegistrySource
from diffusers_provenance.app.checking import MAX_FILE_BYTES, CheckOptions
from diffusers_provenance.credentials import Signer

from ..helpers.app_process import launch_in_process
from ..helpers.audio import create_audio_registry, create_music, save_audio
from ..helpers.certificates import write_certificates
from ..helpers.images import create_image_registry, create_photo
from ..helpers.uploads import CONCEPT_URL, NAMES, write_video


@pytest.fixture(scope="package")
def app(tmp_path_factory):
    """One server, and its uploads. The audio model is confidential, and the registry `missing` does not exist."""
    directory = write_certificates(tmp_path_factory.mktemp("app"))
    images = create_image_registry([Concept(name, "=Owner", "CC BY 4.0", CONCEPT_URL) for name in NAMES])
    audio = create_audio_registry([Concept("bo", "Hidden Owner Ltd")], seed=1, model_id="acme/music")
    images.save_pretrained(directory / "images")
    audio.save_pretrained(directory / "audio")
    photos = [images.mark(create_photo(index), name) for index, name in enumerate(NAMES)]
    for index, photo in enumerate(photos):
        photo.save(directory / f"{index}.png")
    song = audio.mark(create_music(0), "bo", sampling_rate=16_000)
    save_audio(directory / "song.mp3", song)
    write_video(directory / "film.mkv", [photos[3]] * 6, [song])
    create_photo(9).save(directory / "unmarked.jpg")
    (directory / "corrupt.png").write_bytes(b"not an image")
    with (directory / "huge.png").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 123_457)
    signer, output_log = Signer(directory / "chain.pem", directory / "key.pem"), OutputLog(directory / "log.sqlite")
    photos[1].save(signed := directory / "mismatch.jpg", quality=95)
    signer.sign(signed, signed, images.codebook, [NAMES[2]])
    (record,) = output_log.record_outputs([photos[2]], images.codebook, [[NAMES[2]]])
    (song_record,) = output_log.record_outputs([song], audio.codebook, [["bo"]], sampling_rate=16_000)
    images.mark(create_photo(9), NAMES[2]).save(directory / "copied.png")
    sources = [RegistrySource(directory / name, name, name != "audio") for name in ("images", "audio", "missing")]
    with launch_in_process(sources, CheckOptions(None, output_log, signer)) as server:
        yield SimpleNamespace(**vars(server), directory=directory, record=record, song_record=song_record)
