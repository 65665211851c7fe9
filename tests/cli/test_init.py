"""`provenance init` and `provenance add`."""

from diffusers_provenance import Registry

from ..helpers.cli import run_cli


def test_init_and_add(tmp_path, capsys):
    init = ["init", tmp_path / "r", "--modality", "image", "--model-id", "acme/v1", "--concepts", "ana, bo,"]
    assert run_cli(*init) == 0
    secret = (tmp_path / "r" / "secret.json").read_text()
    assert run_cli(*init) == 2
    assert "already contains a registry" in capsys.readouterr().err
    (tmp_path / "more.csv").write_text("name,owner\ncy,A studio\nbo,\n")
    assert run_cli("add", tmp_path / "r", "--concepts-file", tmp_path / "more.csv") == 0
    codebook = Registry.from_pretrained(tmp_path / "r").codebook
    assert (codebook.names, codebook.concepts[2].owner) == (["ana", "bo", "cy"], "A studio")
    assert (tmp_path / "r" / "secret.json").read_text() == secret
