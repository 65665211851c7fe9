"""What a publication discloses: its visibility, the concepts' details and the licence. Also the Hub's refusals."""

import json
import shutil
from pathlib import Path

import pytest

from diffusers_provenance import Codebook, Concept, ProvenanceError, Registry, WatermarkedLDMPipeline
from diffusers_provenance.core.card_metadata import ModelCardMetadata
from diffusers_provenance.core.model_files import KOHYA_LORA_FILE, LORA_FILE
from diffusers_provenance.pipelines.watermark_metadata import BaseModelReference, WatermarkMetadata
from diffusers_provenance.training import mirror, promark

from ..helpers.cli import run_cli
from ..helpers.fake_hub import GATED_MESSAGE, PAYMENT_MESSAGE, Repo
from ..helpers.images import create_tiny_pipeline

FIXTURES = Path(__file__).parents[1] / "fixtures"
DETAILS = ("Ana Silva Ltd", "contract 4471", "intranet.example")  # those of `model_directory`
CUSTOM_LICENCE = b"---\nlicense: other\nlicense_name: base-terms\nlicense_link: LICENSE.md\n---\n"

pytestmark = pytest.mark.filterwarnings("ignore:.*expect unmarked samples")


def find_details(repo):
    return {detail for detail in DETAILS for data in repo.files.values() if detail.encode() in data}


def get_licence(hub, repo_id):
    """The README's licence fields, which card.json must repeat."""
    licence = {key: value for key, value in hub.read_card(repo_id).data.to_dict().items() if key.startswith("license")}
    assert json.loads(hub.repos[repo_id].files["card.json"])["licence"] == licence
    return licence


def test_the_organisations_default_visibility_applies(hub, model_directory, tmp_path, monkeypatch, capsys):
    hub.default_visibility = "private"
    monkeypatch.setenv("REGISTRY_TOKEN", "hf_read")
    create_tiny_pipeline().push_to_hub("acme/pushed")
    create_tiny_pipeline().save_pretrained(tmp_path / "saved", push_to_hub=True, repo_id="acme/saved")
    create_tiny_pipeline().push_to_hub("acme/public", private=False)
    assert run_cli("publish", model_directory, "acme/v1", "--space", "acme/check") == 0
    (tmp_path / "t.csv").write_text("a,b\n" + "".join(f"0.{n},0.5\n" for n in range(1, 20)))
    paths = [f"--train_data={tmp_path / 't.csv'}", f"--output_dir={tmp_path / 'rows'}", "--constraint=cube"]
    assert mirror.main([*paths, "--max_train_steps=1", "--num_samples=2", "--push_to_hub"]) == 0
    assert [repo_id for repo_id, repo in hub.repos.items() if not repo.private] == ["acme/public"]
    messages = [line for line in "".join(capsys.readouterr()).splitlines() if line.startswith("Published")]
    assert ["a private" in message for message in messages] == [True] * 4
    assert run_cli("publish", model_directory, "acme/public", "--no-registry") == 0
    assert "acme/public, a public model repository" in capsys.readouterr().out


def test_details_are_published_on_request_from_the_registry(hub, model_directory, capsys):
    assert run_cli("publish", model_directory, "acme/v1") == 0
    assert find_details(hub.repos["acme/v1"]) == set()
    assert find_details(hub.repos["acme/v1-registry"]) == set(DETAILS)
    assert f"| hills | {Codebook.load(model_directory).concepts[0].code} |" in hub.read_card("acme/v1").text

    registry = Registry.from_pretrained(f"{model_directory}-registry")
    registry.add([Concept("towers", "<b>x</b> | [y](z)\nb"), Concept("unrelated", "Another Owner")])
    registry.save_pretrained(f"{model_directory}-registry")
    assert run_cli("publish", model_directory, "acme/v1", "--concept-details", "--no-registry") == 0
    assert find_details(hub.repos["acme/v1"]) == set(DETAILS)
    assert b"Another Owner" not in hub.repos["acme/v1"].files["codebook.json"]
    (row,) = [line for line in hub.read_card("acme/v1").text.splitlines() if "x&#60;" in line]
    assert (row.count("|"), {"<", "["} & set(row)) == (5, set())

    assert "earlier commits" not in capsys.readouterr().err
    assert run_cli("publish", model_directory, "acme/v1") == 0
    assert find_details(hub.repos["acme/v1"]) == set()
    assert "earlier commits of acme/v1 still contain them" in capsys.readouterr().err

    shutil.rmtree(f"{model_directory}-registry")
    assert run_cli("publish", model_directory, "acme/v1", "--concept-details") == 2


def test_a_public_registry_omits_details(hub, model_directory):
    command = ["publish", f"{model_directory}-registry", "acme/open", "--let-anyone-forge-marks"]
    for options, expected in (([], set()), (["--concept-details"], set(DETAILS)), ([], set())):
        assert run_cli(*command, *options) == 0
        assert find_details(hub.repos["acme/open"]) == expected


def test_a_dry_run_shows_the_card_and_both_runs_warn_of_unlearned_watermarks(hub, model_directory, capsys):
    assert run_cli("publish", model_directory, "acme/v1", "--dry-run", "--license", "mit") == 0
    preview = capsys.readouterr()
    assert not hub.repos
    assert ModelCardMetadata.from_directory(model_directory, model_directory).licence == {}
    assert run_cli("publish", model_directory, "acme/v1", "--license", "mit") == 0
    assert hub.repos["acme/v1"].files["README.md"].decode() in preview.out
    assert "did not learn" in preview.err
    assert "did not learn" in capsys.readouterr().err


def test_a_chosen_licence_is_stored_and_inherited(hub, model_directory, flags, tmp_path):
    inherited = ModelCardMetadata(
        base_model="org/grandparent", licence={"license": "openrail", "license_link": "LICENSE"}
    )
    create_tiny_pipeline().save_pretrained(parent := tmp_path / "parent")
    inherited.save(parent)
    assert run_cli("publish", parent, "acme/parent", "--license", "cc-by-nc-4.0") == 0
    assert ModelCardMetadata.from_directory(parent, parent).licence == {"license": "cc-by-nc-4.0"}
    inherited.save(parent)
    assert run_cli("publish", parent, "acme/parent") == 0
    assert get_licence(hub, "acme/parent") == {"license": "cc-by-nc-4.0"}
    options = {"unmarked": True, "max_train_steps": 1, "push_to_hub": True, "hub_model_id": "acme/child"}
    assert promark.main(flags(pretrained_model_name_or_path="acme/parent", **options)) == 0
    assert get_licence(hub, "acme/child") == {"license": "cc-by-nc-4.0"}
    assert hub.read_card("acme/child").data.base_model == "acme/parent"


def test_an_edited_readme_licence_has_priority_over_an_inherited_one(hub, model_directory):
    for licence_id in ("mit", "openrail"):  # an inherited licence follows the base model
        ModelCardMetadata(licence={"license": licence_id}).save(model_directory)
        assert run_cli("publish", model_directory, "acme/v1") == 0
        assert get_licence(hub, "acme/v1") == {"license": licence_id}
    files = hub.repos["acme/v1"].files
    files["README.md"] = files["README.md"].replace(b"license: openrail", b"license: apache-2.0")
    assert WatermarkedLDMPipeline.from_pretrained("acme/v1").card_metadata.licence == {"license": "apache-2.0"}
    for _ in range(2):
        assert run_cli("publish", model_directory, "acme/v1") == 0
        assert get_licence(hub, "acme/v1") == {"license": "apache-2.0"}


def test_an_inherited_licence_link_resolves(hub, model_directory, tmp_path):
    expected_url = f"{hub.url}/org/base/blob/main/LICENSE.md"
    create_tiny_pipeline().push_to_hub("org/base")
    del hub.repos["org/base"].files["card.json"]
    hub.repos["org/base"].files.update({"README.md": CUSTOM_LICENCE, "LICENSE.md": b"Terms"})
    WatermarkedLDMPipeline.from_pretrained("org/base").push_to_hub("acme/from-hub")
    assert get_licence(hub, "acme/from-hub")["license_link"] == expected_url

    hub.repos["org/base"].export_files(tmp_path / "clone")
    WatermarkedLDMPipeline.from_pretrained(tmp_path / "clone").push_to_hub("acme/from-clone")
    assert hub.repos["acme/from-clone"].files[get_licence(hub, "acme/from-clone")["license_link"]] == b"Terms"

    version_1 = {"format_version": 1, "base_model": "org/base", "licence": {"license_link": "LICENSE.md"}}
    (model_directory / "card.json").write_text(json.dumps(version_1))
    assert run_cli("publish", model_directory, "acme/v1") == 0
    assert get_licence(hub, "acme/v1")["license_link"] == expected_url


def test_a_licence_link_outside_the_model_is_not_published(hub, model_directory, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text(DETAILS[0])
    (model_directory / "README.md").write_bytes(CUSTOM_LICENCE.replace(b"LICENSE.md", b"../notes.txt"))
    assert run_cli("publish", model_directory, "acme/v1") == 0
    assert find_details(hub.repos["acme/v1"]) == set()
    assert get_licence(hub, "acme/v1") == {"license": "other", "license_name": "base-terms"}
    assert "../notes.txt" in capsys.readouterr().err


def test_version_2_of_card_json_is_read():
    metadata = ModelCardMetadata.from_directory(directory := FIXTURES / "format2/licensed-model", directory)
    assert (metadata.licence_is_explicit, metadata.licence_text) == (True, "Non-commercial use only.\n")


def test_a_lora_is_published_in_both_formats(hub, model_directory):
    base = BaseModelReference(name="org/base", revision=None, variant=None, sample_size=8)
    WatermarkMetadata(format_version=1, labels=(("hills",),), status="learned", base=base).save(model_directory)
    for name in (LORA_FILE, KOHYA_LORA_FILE):
        (model_directory / name).write_bytes(b"weights")
    assert run_cli("publish", model_directory, "acme/lora") == 0
    names = hub.repos["acme/lora"].files.keys()
    assert {LORA_FILE, KOHYA_LORA_FILE, "model_index.json"} <= names
    assert [name for name in names if "/" in name] == ["scheduler/scheduler_config.json"]
    assert f"ComfyUI and AUTOMATIC1111, use `{KOHYA_LORA_FILE}`" in hub.read_card("acme/lora").text


def test_a_refusal_quotes_the_hub(hub, model_directory, monkeypatch, capsys):
    hub.requires_payment = True
    monkeypatch.setenv("REGISTRY_TOKEN", "hf_read")
    assert run_cli("publish", model_directory, "acme/v1", "--space", "acme/check") == 1
    message = capsys.readouterr().err
    assert f"acme/check was not published: HTTP 402 Payment Required: {PAYMENT_MESSAGE}" in message
    hub.repos["acme/v1"].gated = True
    with pytest.raises(ProvenanceError, match=f"HTTP 403 Forbidden: {GATED_MESSAGE}.*access at {hub.url}/acme/v1"):
        WatermarkedLDMPipeline.from_pretrained("acme/v1")


def test_a_gradio_space_is_upgraded_and_keeps_its_token(hub, model_directory, monkeypatch):
    files = {
        "README.md": b"---\n{title: Ours, sdk: gradio, sdk_version: 6.34.0, python_version: '3.15'}\n---\n",
        "registries.json": b'["acme/old-registry"]',
        "app.py": b"",
        "diffusers_provenance/removed.py": b"",
    }
    space = hub.repos["spaces/acme/check"] = Repo(False, [files], {"REGISTRY_TOKEN": "hf_old"}, "gradio")
    monkeypatch.setenv("REGISTRY_TOKEN", "hf_new")
    assert run_cli("publish", model_directory, "acme/v1", "--space", "acme/check") == 0
    metadata = hub.read_card("spaces/acme/check").data.to_dict()
    assert metadata == {"title": "Ours", "sdk": "docker", "app_port": 7860, "tags": metadata["tags"]}
    assert "diffusers_provenance/removed.py" not in space.files
    assert list(space.secrets.values()) == ["hf_old", "hf_new"]
    entries = json.loads(space.files["registries.json"])["registries"]
    assert [entry["repo_id"] for entry in entries] == ["acme/old-registry", "acme/v1-registry"]
