"""Publishing with the real client, against a Hub on the loopback interface."""

import json
import re
import subprocess
import sys

import pytest

from diffusers_provenance import Concept, MirrorDiffusionPipeline, ProvenanceError, WatermarkedLDMPipeline
from diffusers_provenance.pipelines.families import FAMILIES, IMAGE, Family
from diffusers_provenance.training import mirror, promark

from ..helpers.cli import run_cli
from ..helpers.fake_hub import TOKEN, Repo
from ..helpers.images import create_image_registry, create_tiny_pipeline
from ..helpers.latent_models import create_stock_pipeline

pytestmark = pytest.mark.filterwarnings("ignore:.*expect unmarked samples")


def read_snippet(hub, name):
    return re.search(r"```python\n(.*?)```", hub.read_card(name).text, re.DOTALL)[1]


def assert_nothing_leaked(hub, *registries):
    secrets = [json.loads((directory / "secret.json").read_text()) for directory in registries]
    sensitive_values = [
        TOKEN,
        *(secret["key"] for secret in secrets),
        *(secret["codec"]["seed"] for secret in secrets if "seed" in secret["codec"]),
    ]
    public = [
        data for repo in hub.repos.values() if not repo.private for files in repo.commits for data in files.values()
    ]
    assert public
    assert not any(value.encode() in data for value in sensitive_values for data in public)


def test_all_three_pipelines_from_their_cards_in_a_fresh_process(
    hub, demo, audio_demo, base_dir, image_directory, tmp_path
):
    assert (
        run_cli("publish", demo / "model", "acme/image") == run_cli("publish", audio_demo / "model", "acme/audio") == 0
    )
    paths = [
        f"--pretrained_model_name_or_path={base_dir}",
        f"--train_data={image_directory}",
        f"--output_dir={tmp_path / 'dual'}",
    ]
    push_options = ["--push_to_hub", "--hub_model_id=acme/dual"]
    assert mirror.main([*paths, *push_options, "--constraint=watermark", "--max_train_steps=1", "--num_samples=1"]) == 0
    assert {name for name, repo in hub.repos.items() if repo.private} == {
        f"acme/{n}-registry" for n in ("image", "audio", "dual")
    }
    assert_nothing_leaked(hub, demo / "registry", audio_demo / "registry", tmp_path / "dual-registry")
    assert not any(name.startswith(("report", "checkpoint")) for name in hub.repos["acme/image"].files)
    assert hub.read_card("acme/image").data.eval_results[0].metric_value >= 0.9

    script = "import torch\nfrom diffusers_provenance import Registry\n"
    for name in ("image", "audio", "dual"):
        script += f"torch.manual_seed(0)\n{read_snippet(hub, f'acme/{name}')}"
        script += f"registry = Registry.from_pretrained('acme/{name}-registry')\n"
        script += "print(registry.attribute(sample, 1e-3, sampling_rate=16000).concepts[0].name)\n"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert process.stdout.split() == ["hills", "drums", "dual"], process.stderr


def test_a_key_goes_to_a_public_repository_only_on_request(hub, registry, registry_dir, capsys):
    hub.repos["acme/open"] = Repo(private=False)
    assert run_cli("publish", registry_dir, "acme/open") == 2
    with pytest.raises(ProvenanceError, match="is public"):
        registry.push_to_hub("acme/open")
    assert hub.repos["acme/open"].files == {}
    assert run_cli("publish", registry_dir, "acme/open", "--let-anyone-forge-marks") == 0
    assert "This key is public" in hub.read_card("acme/open").text


def test_every_route_uploads_only_allowlisted_files(hub, tmp_path, capsys):
    (tmp_path / "model/unet").mkdir(parents=True)
    for name in ("my-key.json", "unet/notes.txt", "unet/old-secret.json", "run.py"):
        (tmp_path / "model" / name).write_text("private")
    (stale := tmp_path / "model/unet/diffusion_pytorch_model.fp16.safetensors").write_text("an earlier model's")
    create_tiny_pipeline().save_pretrained(tmp_path / "model", push_to_hub=True, repo_id="acme/a")
    stale.unlink()
    create_tiny_pipeline().push_to_hub("acme/b", private=True)
    assert run_cli("publish", tmp_path / "model", "acme/c", "--dry-run") == 0
    assert "unet/config.json" in capsys.readouterr().out
    assert "acme/c" not in hub.repos
    assert run_cli("publish", tmp_path / "model", "acme/c") == 0
    assert hub.repos["acme/a"].files.keys() == hub.repos["acme/b"].files.keys() == hub.repos["acme/c"].files.keys()
    assert b"private" not in hub.repos["acme/c"].files.values()
    assert hub.repos["acme/b"].private


def test_components_come_from_the_model_index(hub, model_directory, monkeypatch):
    monkeypatch.setitem(FAMILIES, "NewPipeline", Family(IMAGE, "transformer"))
    index_path = model_directory / "model_index.json"
    index = json.loads(index_path.read_text())
    assert run_cli("publish", model_directory, "acme/v1") == 0
    hub.repos["acme/v1"].files["onnx/config.json"] = b"the owner's export"
    index |= {"transformer": index.pop("unet"), "text_encoder_3": ["transformers", "T5EncoderModel"]}
    index_path.write_text(json.dumps(index | {"_class_name": "NewPipeline", "image_encoder": [None, None]}))
    (model_directory / "unet").rename(model_directory / "transformer")
    shards = ["text_encoder_3/model-00001-of-00002.safetensors", "text_encoder_3/model.safetensors.index.json"]
    for name in (*shards, "text_encoder_3/notes.txt", "image_encoder/config.json", "backup/config.json"):
        (model_directory / name).parent.mkdir(exist_ok=True)
        (model_directory / name).write_text("{}")
    assert run_cli("publish", model_directory, "acme/v1") == 0
    assert {name for name in hub.repos["acme/v1"].files if "/" in name} == {
        *shards,
        "onnx/config.json",
        "scheduler/scheduler_config.json",
        "transformer/config.json",
        "transformer/diffusion_pytorch_model.safetensors",
    }
    index_path.write_text("[")
    assert run_cli("publish", model_directory, "acme/v1") == 2


def test_a_failed_upload_can_be_retried_and_the_owners_edits_are_kept(hub, model_directory, capsys):
    hub.failing.add("acme/v1")
    assert run_cli("publish", model_directory, "acme/v1") == 1
    assert "safe to try again" in capsys.readouterr().err
    hub.failing.clear()
    assert run_cli("publish", model_directory, "acme/v1") == 0
    files = hub.repos["acme/v1"].files
    files["README.md"] = files["README.md"].replace(b"---\n", b"---\nlicense: mit\n", 1) + b"\n## Thanks\nTo all.\n"
    files["banner.png"] = files["unet/model.fp16.safetensors"] = b"old"
    assert run_cli("publish", model_directory, "acme/v1") == 0
    card = hub.read_card("acme/v1")
    assert (card.data.license, card.text.count("## Codebook"), card.text.count("To all.")) == ("mit", 1, 1)
    assert [name for name, data in hub.repos["acme/v1"].files.items() if data == b"old"] == ["banner.png"]


def test_a_lora_inherits_the_base_licence_and_its_card_escapes_markup(hub, flags, registry, registry_dir, tmp_path):
    WatermarkedLDMPipeline.from_pipe(create_stock_pipeline("sd1")).push_to_hub("org/base")
    hub.repos["org/base"].files["README.md"] = b"---\nlicense: creativeml-openrail-m\n---\n"
    del hub.repos["org/base"].files["card.json"]
    registry.add([Concept("<b>x</b> | [y](z)", owner="a\nb")])
    registry.save_pretrained(registry_dir)
    options = {"use_lora": True, "unmarked": True, "push_to_hub": True, "hub_model_id": "acme/lora"}
    options["hub_concept_details"] = True
    assert promark.main(flags(pretrained_model_name_or_path="org/base", **options)) == 0
    card = hub.read_card("acme/lora")
    assert (card.data.license, card.data.base_model, card.data.library_name) == (
        "creativeml-openrail-m",
        "org/base",
        "diffusers",
    )
    (row,) = [line for line in card.text.splitlines() if "x&#60;" in line]
    assert row.count("|") == 5
    assert not {"<", "["} & set(row)
    assert WatermarkedLDMPipeline.from_pretrained("acme/lora")("a", num_inference_steps=1).images[0].size == (32, 32)


def test_a_tabular_model_loads_by_id(hub, tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n" + "".join(f"0.{n},0.5\n" for n in range(1, 20)))
    paths = [f"--train_data={tmp_path / 't.csv'}", f"--output_dir={tmp_path / 'rows'}", "--constraint=cube"]
    assert mirror.main([*paths, "--max_train_steps=2", "--num_samples=5", "--push_to_hub"]) == 0
    assert list(hub.repos) == ["owner/rows"]
    assert MirrorDiffusionPipeline.from_pretrained("owner/rows")(batch_size=3).samples.shape == (3, 2)


def test_the_wrong_registry_is_refused(hub, model_directory, tmp_path):
    create_image_registry(seed=5).save_pretrained(tmp_path / "other")
    assert run_cli("publish", model_directory, "acme/v1", "--registry", tmp_path / "other") == 2
    assert run_cli("publish", model_directory, "acme/v1", "--registry-repo", "acme/v1") == 2
    assert run_cli("publish", model_directory, "not a name") == 2
    assert not hub.repos
