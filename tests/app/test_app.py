"""The app's API, and its command."""

import importlib
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import jwt
import pytest
from gradio_client.exceptions import AppError
from PIL import Image

from diffusers_provenance import ProvenanceError, Registries
from diffusers_provenance.app import server
from diffusers_provenance.app.catalog import Catalog
from diffusers_provenance.app.checking import MAX_FILE_BYTES, check_file
from diffusers_provenance.app.public_results import P_VALUE_BOUNDS

from ..helpers.app_process import check_files
from ..helpers.audio import create_audio_registry, create_music
from ..helpers.cli import run_cli
from ..helpers.docs import read_snippets
from ..helpers.uploads import NAMES, write_video


def upload_files(app, *paths):
    files = [("files", (path.name, path.read_bytes())) for path in paths]
    return httpx.post(f"{app.url}/gradio_api/upload", files=files, trust_env=False, timeout=60).json()


def check_uploads(app, names):
    """The last event of the response, as text."""
    payload = {"data": [[{"path": name, "meta": {"_type": "gradio.FileData"}} for name in names]]}
    event = httpx.post(f"{app.url}/gradio_api/call/check", json=payload, trust_env=False).json()["event_id"]
    response = httpx.get(f"{app.url}/gradio_api/call/check/{event}", trust_env=False, timeout=60)
    return response.text.rpartition("event: ")[2]


def test_eight_clients_get_their_results_and_no_upload_remains(app):
    earlier_paths = set(app.upload_directory.rglob("*"))
    with ThreadPoolExecutor(8) as pool:
        responses = list(
            pool.map(lambda n: check_files(app.url, app.directory / f"{n}.png", app.directory / "song.mp3"), range(8))
        )
    assert [[result["concepts"][0]["name"] for result in response] for response in responses] == [
        [name, "bo"] for name in NAMES
    ]
    assert responses[0][0]["chance_below"] in P_VALUE_BOUNDS
    assert "p_value" not in json.dumps(responses)
    assert set(app.upload_directory.rglob("*")) <= earlier_paths


def test_only_uploads_are_read_and_no_registry_file_is_served(app):
    secret = app.directory / "images/secret.json"
    indirect_path = f"{app.upload_directory}/../..{secret}"
    for path in (secret, "images/secret.json", indirect_path, app.directory / "log.sqlite", app.directory / "key.pem"):
        assert httpx.get(f"{app.url}/gradio_api/file={path}", trust_env=False).status_code == 403
    for path in (str(secret), f"{app.url}/config"):
        assert check_uploads(app, [path]).startswith("error")
    assert secret.exists()
    with pytest.raises(AppError, match="1 to 20 files"):
        check_files(app.url, *[app.directory / "unmarked.jpg"] * 21)


def test_a_refused_batch_does_not_affect_another_visitor(app):
    pending = upload_files(app, app.directory / "3.png")
    refused = upload_files(app, *[app.directory / "3.png"] * 21)
    assert check_uploads(app, refused).startswith("error")
    assert not any(Path(name).parent.exists() for name in refused)
    assert '"verdict": "error"' in check_uploads(app, refused[:1])
    assert NAMES[3] in check_uploads(app, pending)
    assert NAMES[3] in check_uploads(app, upload_files(app, app.directory / "3.png"))


def test_an_oversized_file_is_truncated_and_gets_its_own_error(app):
    names = upload_files(app, app.directory / "huge.png", app.directory / "2.png")
    assert Path(names[0]).stat().st_size == MAX_FILE_BYTES + 1
    oversized, marked = json.loads(check_uploads(app, names).partition("data: ")[2])[0]
    assert (oversized["error"], marked["concepts"][0]["name"]) == ("it is larger than the limit of 50 MB", NAMES[2])


def test_a_confidential_models_result_has_no_private_data_even_when_signed(app):
    (result,) = check_files(app.url, app.directory / "song.mp3")
    assert result["concepts"][0]["outputs"] == [{"status": "matched", "id": None, "time": None}]
    text = json.dumps([result, jwt.decode(result["signed_result"], options={"verify_signature": False})])
    assert not [x for x in ("Hidden Owner", app.song_record.id, "p_value", "similarity", "log.sqlite") if x in text]


def test_a_server_side_error_is_not_shown(registry, photo, monkeypatch, tmp_path):
    def fail(*_, **__):
        raise ProvenanceError("/srv/private/log.sqlite is corrupt")

    monkeypatch.setattr(Registries, "attribute", fail)
    photo.save(tmp_path / "photo.png")
    result = check_file(Catalog(Registries([registry])), tmp_path / "photo.png").result
    assert (result["verdict"], "private" in json.dumps(result)) == ("error", False)


def test_the_app_and_the_command_read_the_same_files(app, tmp_path, capsys):
    photo = Image.open(app.directory / "1.png")
    photo.save(tmp_path / "phone.HEIC", quality=90)
    photo.save(tmp_path / "no-extension", "WEBP", quality=95)
    shutil.copy(app.directory / "song.mp3", tmp_path / "song.download")
    write_video(tmp_path / "silent.mkv", [photo] * 2)
    (tmp_path / "notes.txt").write_text("text")
    files = sorted(tmp_path.iterdir())
    assert run_cli("attribute", app.directory / "images", *files, "--also", app.directory / "audio", "--json") == 1
    expected = [json.loads(line)["verdict"] for line in capsys.readouterr().out.splitlines()]
    assert expected == ["attributed", "error", *["attributed"] * 3]
    assert [result["verdict"] for result in check_files(app.url, *files)] == expected


def test_every_audio_stream_of_a_video_is_checked(tmp_path):
    audio_registry = create_audio_registry(seed=1)
    tracks = [create_music(1, 2.3), audio_registry.mark(create_music(2, 5.2), "cy", sampling_rate=16_000)]
    path = write_video(tmp_path / "film.mkv", [Image.new("RGB", (32, 32))], tracks)
    result = check_file(Catalog(Registries([audio_registry])), path).result
    assert ([concept["name"] for concept in result["concepts"]], result["seconds"]) == (["cy"], 5.2)


@pytest.mark.parametrize("name", ["song.mp3", "film.mkv"])
def test_a_recording_beyond_the_duration_limit_is_refused(app, name, monkeypatch):
    monkeypatch.setattr("diffusers_provenance.app.checking.MAX_SECONDS", 3)
    assert "longer than the limit" in check_files(app.url, app.directory / name)[0]["error"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [([], True), (["--host", "0.0.0.0"], False), (["--host", "0.0.0.0", "--concept-details"], True)],
)
def test_details_are_shown_by_default_on_loopback_only(options, expected, monkeypatch):
    sources = []
    monkeypatch.setattr(server, "serve_sources", lambda arguments, **_: sources.extend(arguments))
    assert run_cli("serve", "registry", *options) == 0
    assert sources[0].concept_details is expected


def test_the_command_passes_on_the_output_log_and_the_signer(app, monkeypatch):
    calls = []
    monkeypatch.setattr(server, "serve_sources", lambda _, options, **__: calls.append(options))
    monkeypatch.chdir(app.directory)
    assert (
        run_cli("serve", "images", "--output-log=log.sqlite", "--certificate=chain.pem", "--signing-key=key.pem") == 0
    )
    assert calls[0].signer and calls[0].output_log.path.name == "log.sqlite"
    assert run_cli("serve", "images", "--output-log=mistyped.sqlite") == 2


def test_the_manuals_client_example_runs(app, monkeypatch):
    monkeypatch.chdir(app.directory)
    shutil.copy("1.png", "upload.png")
    snippet = next(snippet for snippet in read_snippets("docs/guides/platform.md") if "/check" in snippet)
    exec(snippet.replace("http://127.0.0.1:7860", app.url), scope := {})
    assert scope["results"][0]["concepts"][0]["owner"] == "=Owner"


def test_a_missing_extra_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gradio", None)
    for name in ("diffusers_provenance.app", "diffusers_provenance.cli.serve"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(ImportError, match=r'pip install "\.\[app\]"'):
        importlib.import_module("diffusers_provenance.app")
    assert run_cli("serve") == 2
    assert 'pip install ".[app]"' in capsys.readouterr().err
