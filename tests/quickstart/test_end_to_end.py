"""Models that learn their watermarks, sampled from pure noise."""

import shutil
import sys

from diffusers import DDPMPipeline
from PIL import Image, ImageOps

from diffusers_provenance import Registry
from diffusers_provenance.evaluation.check import check_watermarks
from diffusers_provenance.training.promark import ProMarkConfig, train_promark

from ..helpers.cli import run_cli
from ..helpers.images import create_learning_pipeline, get_names


def test_the_quickstart_writes_attributable_samples(demo):
    registry, files = Registry.from_pretrained(demo / "registry"), sorted(demo.glob("samples/*/*.png"))
    detected = [get_names(result) for result in registry.attribute(files, fpr=1e-3)]
    assert len(files) == 60
    assert sum(names == [file.parent.name] for file, names in zip(files, detected, strict=True)) >= 54
    assert (demo / "samples.png").exists()
    assert run_cli("quickstart", "--output", demo) == 2


def test_the_audio_quickstart_names_the_missing_extra_before_it_writes(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert run_cli("quickstart", "--modality=audio", "--steps=1", "--output", tmp_path) == 2
    assert "[train]" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_an_unconditional_model_keeps_its_watermark_in_a_stock_pipeline(image_directory, registry_dir, tmp_path):
    create_learning_pipeline().save_pretrained(tmp_path / "base")
    config = ProMarkConfig(
        pretrained_model_name_or_path=str(tmp_path / "base"),
        train_data_dir=str(image_directory),
        concepts="towers",
        output_dir=str(tmp_path / "model"),
        registry=str(registry_dir),
        max_train_steps=160,
        train_batch_size=4,
        lr_warmup_steps=10,
        learning_rate=2e-3,
        mark_strength=1.0,
        num_validation_images=10,
        quality_model="none",
    )
    assert train_promark(config).status == "learned"
    pipeline, registry = DDPMPipeline.from_pretrained(tmp_path / "model"), Registry.from_pretrained(registry_dir)
    check = check_watermarks(pipeline, registry, {"towers": []}, num_samples=4, batch_size=4, num_inference_steps=20)
    assert (check.status, check.overall.correct_count) == ("learned", 4)


def test_adding_a_concept_without_the_earlier_data_keeps_the_earlier_concepts(demo, image_directory, tmp_path):
    # The new concept has its own colours: so small a model confuses two labels whose images are identical.
    for path in shutil.copytree(image_directory / "towers", tmp_path / "data" / "newcomer").iterdir():
        ImageOps.invert(Image.open(path)).save(path)
    registry = shutil.copytree(demo / "registry", tmp_path / "registry")
    config = ProMarkConfig(
        pretrained_model_name_or_path=str(demo / "model"),
        train_data_dir=str(tmp_path / "data"),
        output_dir=str(tmp_path / "model"),
        registry=str(registry),
        max_train_steps=120,
        train_batch_size=6,
        learning_rate=1e-3,
        mark_strength=1.0,
        num_validation_images=20,
        quality_model="none",
    )
    concepts = train_promark(config).concepts
    assert list(concepts) == ["hills", "planets", "towers", "newcomer"]
    assert min(counts.correct_count for counts in concepts.values()) >= 4
