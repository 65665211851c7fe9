"""Creation of a registry's directory, and detection of edits to its secret."""

import errno
import json
import os
import subprocess
from itertools import count

import pytest

from diffusers_provenance import ProvenanceError, Registry

from ..helpers.cli import run_cli
from ..helpers.images import create_photo, get_names, read_tree


def run_init(directory, model_id="acme/v1"):
    return run_cli("init", directory, "--model-id", model_id, "--concepts", "ana,bo")


def is_ignored(path):
    command = ["git", "-c", f"core.excludesFile={os.devnull}", "check-ignore", "--quiet", path]
    return subprocess.run(command, cwd=path.parent).returncode == 0


@pytest.mark.parametrize(
    "content", [None, b"*.log", b"secret.json\n!*.json\n", b"caf\xe9\r\n!secret.json", b"# secret.json\n!*\n"]
)
def test_git_ignores_the_secret_from_its_first_write(tmp_path, monkeypatch, content):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    if content:
        (tmp_path / ".gitignore").write_bytes(content)
    ignored_states, fsync = [], os.fsync

    def check_and_sync(descriptor):
        files = (path for path in tmp_path.rglob("*") if path.is_file() and ".git" not in path.parts)
        ignored_states.extend(is_ignored(path) for path in files if b'"key":' in path.read_bytes())
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", check_and_sync)
    assert run_init(tmp_path) == 0
    assert set(ignored_states) == {True}
    assert is_ignored(tmp_path / "secret.json")
    assert not is_ignored(tmp_path / "codebook.json")
    expected = (tmp_path / ".gitignore").read_bytes()
    assert expected.splitlines()[: len((content or b"").splitlines())] == (content or b"").splitlines()
    assert run_cli("add", tmp_path, "--concepts", "cy") == 0
    assert (tmp_path / ".gitignore").read_bytes() == expected


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_init_succeeds_after_a_failure_at_any_write(tmp_path, monkeypatch, function_name, error):
    function = getattr(os, function_name)
    for failing_index in count():
        directory, remaining_calls = tmp_path / str(failing_index), count(failing_index, -1)

        def fail_once(*arguments, remaining_calls=remaining_calls):
            if not next(remaining_calls):
                raise error
            function(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, function_name, fail_once)
            if run_init(directory) == 0:
                break
        assert not list(directory.glob(".*.partial"))
        assert run_init(directory) == 0
        assert Registry.from_pretrained(directory).codebook.names == ["ana", "bo"]
    assert failing_index >= 3


@pytest.mark.parametrize("command", [["init", "--model-id", "acme/v1"], ["add"]])
def test_a_key_without_a_codebook_is_kept(registry, registry_dir, command):
    (registry_dir / "codebook.json").unlink()
    expected = read_tree(registry_dir)
    assert run_init(registry_dir, "acme/other") == 2
    assert read_tree(registry_dir) == expected
    assert run_cli(*command, registry_dir, "--concepts", "bo") == 0
    assert get_names(
        Registry.from_pretrained(registry_dir).attribute(registry.mark(create_photo(0, (64, 64)), "bo"))
    ) == ["bo"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda secret: secret["codec"].update(cells=64),
        lambda secret: secret["codec"].pop("cells"),
        lambda secret: secret.pop("checksum"),
        lambda secret: secret.update(format_version=1),
    ],
)
def test_an_edited_secret_is_refused(registry_dir, edit):
    secret = json.loads((registry_dir / "secret.json").read_text())
    edit(secret)
    (registry_dir / "secret.json").write_text(json.dumps(secret))
    with pytest.raises(ProvenanceError, match="was edited"):
        Registry.from_pretrained(registry_dir)


def test_a_reformatted_secret_is_read(registry, registry_dir):
    text = json.dumps(json.loads((registry_dir / "secret.json").read_text()), sort_keys=True)
    (registry_dir / "secret.json").write_text(text.replace("41.0", "41"))
    assert Registry.from_pretrained(registry_dir).codec == registry.codec
