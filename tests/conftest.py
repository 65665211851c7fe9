"""Shared fixtures. The imports are lazy, because xdist's controller also loads this file, before any worker starts."""

import atexit
import gc
import os
import sys
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from filelock import FileLock
from hypothesis import settings
lazy import torch
lazy from accelerate.state import AcceleratorState
lazy from huggingface_hub import constants

lazy from diffusers_provenance.cli import main
lazy from diffusers_provenance.quickstart.synthetic_images import write_synthetic_images

lazy from .helpers import fake_hub
lazy from .helpers.audio import create_audio_registry
lazy from .helpers.images import create_image_registry, create_photo, create_tiny_pipeline

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

_TRAINED = ("audio_demo", "demo")  # a test that needs both waits least in the group of the slower one
# Longest first, so that no worker ends with a long job while the others are idle.
_LONG_GROUPS = (*_TRAINED, "tests/test_gpu", "training/", "quickstart/", "app", "objective/", "cli/")


def _get_group(item):
    fixture_name = next((name for name in (*_TRAINED, "app") if name in item.fixturenames), None)
    return fixture_name or f"{item.path.parent.name}/{item.path.stem}"


def _get_priority(item):
    group = _get_group(item)
    return next((index for index, prefix in enumerate(_LONG_GROUPS) if group.startswith(prefix)), len(_LONG_GROUPS))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a trained model, the app's server or a file stay in one process. Long jobs start first."""
    items.sort(key=_get_priority)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_get_group(item)))
        if _get_group(item) in _TRAINED:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_logstart():
    """Exempt what earlier tests imported from later collections. A full scan takes 0.4 s."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    if "triton" in sys.modules:  # it would report its frozen objects as leaked
        atexit.register(gc.unfreeze)


@pytest.fixture(autouse=True)
def seed_new_keys(monkeypatch):
    """Whether a small image is attributed depends on the key, so every new key comes from a seeded sequence."""
    monkeypatch.setattr("diffusers_provenance.core.keys.secrets", SimpleNamespace(token_bytes=Random(0).randbytes))


@pytest.fixture
def two_threads():
    """Process the items of a batch concurrently, as on a user's machine."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def registry():
    return create_image_registry()


@pytest.fixture
def registry_dir(registry, tmp_path):
    registry.save_pretrained(tmp_path / "registry")
    return tmp_path / "registry"


@pytest.fixture(scope="session")
def photo():
    return create_photo(0)


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("image_directory")
    write_synthetic_images(directory, 24)
    return directory


@pytest.fixture(scope="session")
def base_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    create_tiny_pipeline().save_pretrained(directory)
    return directory


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The real client, here and in child processes, talks to a fake Hub, with an empty cache."""
    server = fake_hub.start()
    variables = {"HF_ENDPOINT": server.url, "HF_TOKEN": fake_hub.TOKEN, "HF_HUB_CACHE": str(tmp_path / "child-cache")}
    for name, value in (variables | {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)  # behind the module-level functions
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    # The user's own settings for the real Hub must not reach this one.
    for name, value in {"HF_HUB_ETAG_TIMEOUT": 60, "HF_HUB_DOWNLOAD_TIMEOUT": 60, "HF_HUB_OFFLINE": False}.items():
        monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, name, value)
    yield server
    server.shutdown()


def _run_quickstart_once(tmp_path_factory, registry, steps):
    """Train in the first worker process that asks. The others wait for its result."""
    modality, root = registry.codebook.modality, tmp_path_factory.getbasetemp()
    directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / f"{modality}-demo"
    with FileLock(directory.with_suffix(".lock")):
        if not (directory / "samples.png").exists():
            registry.save_pretrained(directory / "registry")
            assert main(["quickstart", f"--modality={modality}", f"--output={directory}", f"--steps={steps}"]) == 0
    return directory


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    return _run_quickstart_once(tmp_path_factory, create_image_registry([]), 200)


@pytest.fixture(scope="session")
def audio_demo(tmp_path_factory):
    # Each sample takes Griffin-Lim. The training report still checks 20 of them.
    with (
        patch("diffusers_provenance.training.finetuning.strength._LATENT_SAMPLE_COUNT", 6),
        patch.dict("diffusers_provenance.quickstart.run._SAMPLE_COUNTS", audio=6),
    ):
        return _run_quickstart_once(tmp_path_factory, create_audio_registry([]), 400)


@pytest.fixture
def flags(base_dir, image_directory, registry_dir, tmp_path):
    def build_flags(name="model", **changes):
        options = {
            "pretrained_model_name_or_path": base_dir,
            "train_data_dir": image_directory,
            "output_dir": tmp_path / name,
            "registry": registry_dir,
            "max_train_steps": 4,
            "lr_warmup_steps": 1,
            "num_validation_images": 3,
            "num_inference_steps": 1,
            "quality_model": "none",
        }
        items = (options | changes).items()
        return [f"--{key}" if value is True else f"--{key}={value}" for key, value in items if value is not None]

    yield build_flags
    AcceleratorState._reset_state(reset_partial_state=True)  # precision is fixed once per process
