"""`provenance mark`."""

import pytest
from PIL import Image

from diffusers_provenance import OutputLog

from ..helpers.audio import create_audio_registry, create_music, save_audio
from ..helpers.cli import run_cli
from ..helpers.images import create_photo, get_names, read_tree

pytestmark = pytest.mark.usefixtures("two_threads")


def test_bad_files_are_named_and_the_rest_marked(registry_dir, art, tmp_path, capsys):
    (art / "bo" / "broken.png").write_text("junk")
    Image.new("RGB", (200, 200)).save(art / "bo" / "blank.png")
    assert run_cli("mark", registry_dir, art, tmp_path / "out") == 1
    errors = capsys.readouterr().err
    assert "broken.png was not marked: cannot read" in errors
    assert "blank.png" in errors
    assert [file.name for file in (tmp_path / "out" / "bo").iterdir()] == ["three.webp"]


def test_mark_overwrites_no_input_and_no_unrelated_file(registry, registry_dir, art):
    before = {file: file.read_bytes() for file in art.rglob("*.*")}
    one, three = art / "ana/one.png", art / "bo/three.webp"
    assert run_cli("mark", registry_dir, art, art) == 2
    assert run_cli("mark", registry_dir, art, art / "marked") == 2
    assert run_cli("mark", registry_dir, one, one, "--concept", "ana", "--overwrite") == 2
    assert run_cli("mark", registry_dir, one, one.parent, "--concept", "ana") == 2
    assert run_cli("mark", registry_dir, one, three, "--concept", "ana") == 1
    assert before == {file: file.read_bytes() for file in art.rglob("*.*")}
    assert run_cli("mark", registry_dir, one, three, "--concept", "ana", "--overwrite") == 0
    assert get_names(registry.attribute(three)) == ["ana"]


def test_mark_replaces_only_a_marked_copy_of_the_same_content(registry_dir, tmp_path):
    original, target = create_photo(3, (213, 167)), tmp_path / "out.jpg"
    original.save(tmp_path / "original.png")
    create_photo(4, original.size).save(tmp_path / "other.png")
    original.paste("red", (101, 57, 104, 60))
    original.save(tmp_path / "retouched.png")
    for _ in range(2):
        assert run_cli("mark", registry_dir, tmp_path / "original.png", target, "--concept", "ANA") == 0
    expected = read_tree(tmp_path)
    for name, concept in [("other.png", "ana"), ("retouched.png", "ana"), ("original.png", "bo")]:
        assert run_cli("mark", registry_dir, tmp_path / name, target, "--concept", concept) == 1
    assert read_tree(tmp_path) == expected


@pytest.mark.parametrize("output_name", ["out.flac", "out.ogg"])
def test_mark_does_not_replace_another_marked_audio_file(tmp_path, output_name):
    create_audio_registry().save_pretrained(tmp_path / "registry")
    first, second = (save_audio(tmp_path / f"{seed}.wav", create_music(seed, 3.1)) for seed in range(2))
    statuses = [
        run_cli("mark", tmp_path / "registry", source, tmp_path / output_name, "--concept", "ana")
        for source in (first, second, first)
    ]
    assert statuses == [0, 1, 0]


def test_two_inputs_never_have_the_same_output(registry, registry_dir, art, tmp_path, capsys):
    (art / "bo/three.webp").unlink()
    create_photo(5, (213, 167)).save(art / "bo/one.png")
    (tmp_path / "out/ana").mkdir(parents=True)
    (tmp_path / "out/bo").symlink_to("ana")
    assert run_cli("mark", registry_dir, art, tmp_path / "out", "--overwrite") == 1
    assert "also the output of" in capsys.readouterr().err
    assert get_names(registry.attribute(tmp_path / "out/ana/one.png")) == ["ana"]


def test_an_unknown_concept_stops_mark_before_it_writes(registry_dir, art, tmp_path, capsys):
    (art / "bo").rename(art / "eve")
    assert run_cli("mark", registry_dir, art, tmp_path / "out") == 2
    assert "'eve'" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_mark_logs_each_file_once_and_does_not_declare_it_generated(registry_dir, art, tmp_path, capsys):
    log_option, target = f"--output-log={tmp_path / 'log.sqlite'}", tmp_path / "out.png"
    assert run_cli("attribute", registry_dir, art, log_option) == 2
    for _ in range(2):
        assert run_cli("mark", registry_dir, art / "ana/one.png", target, "--concept=ana", log_option) == 0
    assert OutputLog(tmp_path / "log.sqlite").count_records() == 1
    assert b"DigitalSourceType" not in target.read_bytes()
    assert run_cli("attribute", registry_dir, target, log_option) == 0
    assert "matches output" in capsys.readouterr().out
