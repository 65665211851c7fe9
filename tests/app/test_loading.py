"""Loading and reloading the app's registries."""

import shutil
import threading

import pytest

from diffusers_provenance import ProvenanceError
from diffusers_provenance.app import loading
from diffusers_provenance.app.catalog import RegistrySource
from diffusers_provenance.app.loading import CatalogLoader

from ..helpers.cli import run_cli
from ..helpers.images import create_image_registry
from ..helpers.stored_formats import FORMAT_1


@pytest.fixture(autouse=True)
def wait_for_reloads(monkeypatch):
    monkeypatch.setattr(loading, "RELOAD_TIMEOUT_SECONDS", 300)


def create_loader(*names, tokens=()):
    return CatalogLoader([RegistrySource(name, f"label {index}", True, tokens) for index, name in enumerate(names)])


def load_names(loader):
    return loader.load_catalog().registries.members[0].codebook.names


def test_a_registry_with_corrupt_weights_is_unchecked_until_it_is_repaired(tmp_path):
    create_image_registry(seed=9).save_pretrained(tmp_path / "intact")
    shutil.copytree(FORMAT_1 / "latent-registry", corrupt := tmp_path / "corrupt")
    next(corrupt.glob("*.safetensors")).write_bytes(b"truncated")
    with pytest.raises(ProvenanceError, match="no registry could be loaded"):
        create_loader(corrupt)
    loader = create_loader(corrupt, tmp_path / "intact")
    before = loader.load_catalog()
    shutil.copytree(FORMAT_1 / "latent-registry", corrupt, dirs_exist_ok=True)
    after = loader.load_catalog()
    assert (before.unchecked_models, after.unchecked_models) == (("label 0",), ())
    assert after.registries.members[1] is before.registries.members[0]


def test_a_removed_directory_is_not_replaced_by_a_hub_repository(hub, registry_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(registry_dir, "acme/registry")
    loader = create_loader("acme/registry")
    shutil.rmtree("acme")
    assert run_cli("add", registry_dir, "--concepts=dee") == run_cli("publish", registry_dir, "acme/registry") == 0
    assert (load_names(loader), loader.load_catalog().stale_models) == (["ana", "bo", "cy"], {"acme/v1"})


def test_the_hub_is_polled_at_intervals_and_its_failure_keeps_the_registry(hub, registry_dir, monkeypatch):
    clock = [0]
    monkeypatch.setattr(loading, "monotonic", lambda: clock[0])
    assert run_cli("publish", registry_dir, "acme/registry") == 0
    tokens = ["hf_expired", hub.create_read_token("acme/registry")]
    loader = create_loader("acme/registry", tokens=tokens)
    assert run_cli("add", registry_dir, "--concepts=dee") == run_cli("publish", registry_dir, "acme/registry") == 0
    assert "dee" not in load_names(loader)
    clock[0] += loading.POLL_INTERVAL_SECONDS
    assert "dee" in load_names(loader)
    hub.read_tokens.clear()
    clock[0] += loading.POLL_INTERVAL_SECONDS
    assert "dee" in load_names(loader)
    assert loader.load_catalog().stale_models == {"acme/v1"}
    assert create_loader("acme/registry", tokens=tokens).load_catalog().stale_models == {"acme/v1"}  # from the cache


def test_a_stalled_reload_does_not_block_requests(registry_dir, monkeypatch):
    loader, load_registry, is_released = create_loader(registry_dir), loading._load_registry, threading.Event()
    monkeypatch.setattr(loading, "_load_registry", lambda path: is_released.wait() and load_registry(path))
    monkeypatch.setattr(loading, "RELOAD_TIMEOUT_SECONDS", 0)
    assert run_cli("add", registry_dir, "--concepts=dee") == 0
    assert "dee" not in load_names(loader)
    is_released.set()
    loader._loaders[0]._thread.join()
    assert "dee" in load_names(loader)
