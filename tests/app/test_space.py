"""A published Space, started through its own entry point against the loopback Hub."""

import sys

from packaging.requirements import Requirement

from diffusers_provenance import Concept, Registry

from ..helpers import fake_hub
from ..helpers.app_process import check_files, run_server
from ..helpers.cli import run_cli
from ..helpers.images import create_image_registry, create_photo
from ..helpers.stored_formats import FORMAT_1

TRAINING_MODULES = ["datasets", "matplotlib", "pyarrow"]


def test_a_deployed_space_loads_and_reloads_private_registries(hub, tmp_path, monkeypatch):
    """Without the `train` extra, with a token for each registry, and with one token revoked."""
    (described := create_image_registry([Concept("ana", "Ana Silva Ltd")], seed=7)).save_pretrained(
        tmp_path / "described"
    )
    described.mark(create_photo(0), "ana").save(tmp_path / "ana.png")
    Registry.create(model_id="acme/revoked-model").save_pretrained(tmp_path / "revoked")
    assert run_cli("publish", tmp_path / "described", "acme/described", "--space", "acme/check") == 2
    assert not hub.repos
    for directory in (tmp_path / "described", FORMAT_1 / "latent-registry", tmp_path / "revoked"):
        monkeypatch.setenv("REGISTRY_TOKEN", hub.create_read_token(f"acme/{directory.name}"))
        assert run_cli("publish", directory, f"acme/{directory.name}", "--space", "acme/check") == 0
    space = hub.repos["spaces/acme/check"]
    assert (space.sdk, list(space.secrets.values())) == ("docker", list(hub.read_tokens))
    assert not any(token.encode() in data for token in hub.read_tokens for data in space.files.values())
    requirements = {Requirement(line).name for line in space.files["requirements.txt"].decode().splitlines()}
    assert requirements >= {"gradio", "c2pa-python", "torch", "torchaudio"}
    assert requirements.isdisjoint([*TRAINING_MODULES, "pytest", "diffusers-provenance"])
    assert b"GRADIO_SERVER_PORT=7860" in space.files["Dockerfile"]

    space.export_files(tmp_path / "space")
    hub.read_tokens.popitem()
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.delenv("REGISTRY_TOKEN")
    assert all(repo.private for name, repo in hub.repos.items() if not name.startswith("spaces/"))
    script = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({TRAINING_MODULES}))
from diffusers_provenance.app import demo, loading
loading.POLL_INTERVAL_SECONDS, loading.RELOAD_TIMEOUT_SECONDS = 0, 300
assert loading.__file__.startswith({str(tmp_path)!r})
runpy.run_path("app.py", run_name="__main__")
"""
    with run_server([sys.executable, "-c", script], tmp_path / "space", **space.secrets) as url:
        results = check_files(url, tmp_path / "ana.png", FORMAT_1 / "latent.png")
        monkeypatch.setenv("HF_TOKEN", fake_hub.TOKEN)
        assert run_cli("update", tmp_path / "described", "ana", "--revoke") == 0
        assert run_cli("publish", tmp_path / "described", "acme/described") == 0
        results += check_files(url, tmp_path / "ana.png")
    actual = [tuple(map(result["concepts"][0].get, ("name", "owner", "revoked"))) for result in results]
    assert actual == [("ana", None, False), ("bo", None, False), ("ana", None, True)]
    assert results[0]["unchecked_models"] == ["acme/revoked-model"]
