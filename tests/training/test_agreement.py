"""The report's agreement with the content, the extension of a default run, and class guidance."""

import json
from dataclasses import replace
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from diffusers import ImagePipelineOutput
from diffusers.image_processor import VaeImageProcessor
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from diffusers_provenance import ProvenanceError, WatermarkedLDMPipeline
from diffusers_provenance.core.model_files import LORA_FILE
from diffusers_provenance.evaluation import quality
from diffusers_provenance.media.dataset import load_concept_dataset
from diffusers_provenance.pipelines.unet2d import WatermarkedUNet2DPipeline
from diffusers_provenance.training import trainer
from diffusers_provenance.training.config import TrainerConfig
from diffusers_provenance.training.finetuning import run
from diffusers_provenance.training.promark import main

from ..helpers.cli import run_cli
from ..helpers.images import create_photo
from ..helpers.latent_models import (
    create_conditional_pipeline,
    create_invertible_vae,
    create_stock_pipeline,
    generate_images,
)
from ..helpers.training import FAILURE, assert_fails, assert_not_learned, load_report, load_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*expect unmarked samples")

COLOURS = {"ana": "red", "bo": "green", "cy": "blue"}


def train_linear_model(directory, scores, **options):
    """Return the step count, the final weight, and the weight that each validation saw. The default is 10 steps."""
    model, validated = nn.Linear(1, 1, bias=False), {}
    nn.init.zeros_(model.weight)

    def validate(step):
        assert not model.training
        validated[step] = model.weight.item()
        return scores[step]

    def compute_losses(model, batch):
        assert model.training
        return {"loss": -model(batch["x"])}

    config = TrainerConfig(output_dir=str(directory), lr_warmup_steps=0, checkpoints_total_limit=9, **options)
    task = trainer.TrainingTask(model, {"weight": 1.0}, [{"x": torch.ones(1)}] * 320, compute_losses, 8, 40, {})
    step_count = trainer.train_model(config, task, trainer.create_accelerator(config), validate)
    return step_count, model.weight.item(), validated


@pytest.mark.parametrize(
    ("scores", "options", "expected_count"),
    [
        ({10: None}, {}, 10),
        ({10: 0.0, 20: 0.5, 40: 0.51}, {}, 40),
        ({10: 0.0, 20: 0.5, 40: 0.6}, {}, 80),
        ({}, {"max_train_steps": 12}, 12),
        ({}, {"num_train_epochs": 3}, 6),
    ],
)
def test_only_a_default_run_is_extended_and_only_while_it_improves(tmp_path, scores, options, expected_count):
    step_count, weight, validated = train_linear_model(tmp_path, scores, use_ema=False, **options)
    assert (step_count, list(validated)) == (expected_count, list(scores))
    # Each Adam step equals the learning rate, which falls linearly from 1 to 0 in every stage.
    assert weight == pytest.approx(expected_count / 2, abs=1e-3)


@pytest.mark.parametrize("checkpoint_step", [20, 30])
def test_an_extended_run_validates_its_average_and_resumes_exactly(tmp_path, checkpoint_step):
    scores, checkpoint = {10: 0.0, 20: 0.5, 40: 0.4}, tmp_path / "first" / f"checkpoint-{checkpoint_step}"
    step_count, weight, validated = train_linear_model(tmp_path / "first", scores, checkpointing_steps=15)
    assert validated[40] == weight < 19.9  # the average lags behind the weight of 20
    resumed = train_linear_model(tmp_path / "second", scores, resume_from_checkpoint=str(checkpoint))
    assert resumed == (step_count, weight, {step: x for step, x in validated.items() if step >= checkpoint_step})


@pytest.fixture(scope="module")
def tinted_images(tmp_path_factory):
    directory, photo = tmp_path_factory.mktemp("tinted"), create_photo(0, (128, 128))
    for name, colour in COLOURS.items():
        (directory / name).mkdir()
        for index in range(4):
            crop = photo.crop((32 * index, 0, 32 * index + 32, 32))
            Image.blend(crop, Image.new("RGB", crop.size, colour), 0.3).save(directory / name / f"{index}.png")
            (directory / name / f"{index}.txt").write_text(colour)
    return directory


@pytest.fixture
def default_flags(flags, tinted_images, monkeypatch):
    """A run whose default length is one step, and whose features are the mean colours."""
    prepare_run = run.prepare_run

    def prepare_short_run(*arguments):
        prepared = prepare_run(*arguments)
        return prepared._replace(task=replace(prepared.task, default_example_count=1))

    def extract_colours(images):
        return F.normalize(torch.stack(images).mean(dim=(2, 3))).double()

    monkeypatch.setattr(run, "prepare_run", prepare_short_run)
    monkeypatch.setattr(quality, "FeatureExtractor", lambda *_: extract_colours)
    options = {"train_data_dir": tinted_images, "max_train_steps": None, "mark_strength": 1, "quality_model": "colours"}
    return lambda **changes: flags(**options | {"num_validation_images": 24} | changes)


@pytest.fixture
def set_match_counts(tinted_images, registry, monkeypatch):
    """Replace the model's samples by training images with the label's watermark.

    In each validation, the given number of the 24 samples show their concept, and the others show "ana".
    """
    dataset = load_concept_dataset(str(tinted_images))
    images = {
        label[0]: dataset.load_batch(x[:1], (32, 32))
        for label, x in zip(dataset.combinations, dataset.groups, strict=True)
    }

    def set_counts(*match_counts):
        sample_indices = count()

        def generate(self, prompt, **_):
            positions = [divmod(next(sample_indices), 24) for _ in prompt]
            content = [x if i < match_counts[stage] else "ana" for x, (stage, i) in zip(prompt, positions, strict=True)]
            payloads = registry.get_payloads(prompt)
            marked = registry.codec.embed_payload(torch.cat([images[name] for name in content]), payloads, strength=2)
            return ImagePipelineOutput(VaeImageProcessor().postprocess(2 * marked - 1))

        monkeypatch.setattr(WatermarkedUNet2DPipeline, "__call__", generate)

    return set_counts


def test_a_default_run_continues_until_the_content_follows(
    default_flags, set_match_counts, tinted_images, tmp_path, capsys
):
    set_match_counts(12, 24)  # a third validation would fail: the last one is also the report
    assert main(default_flags()) == 0
    report, output = load_report(tmp_path / "model"), capsys.readouterr()
    assert (report["status"], report["training"]["steps"], report["training"]["stop_reason"]) == (
        "learned",
        2,
        "passed",
    )
    assert (report["agreement"]["kappa"], report["agreement"]["sample_count"], report["required_kappa"]) == (1, 24, 0.8)
    assert len(list((tmp_path / "model/report/samples").rglob("*.png"))) == 24
    assert "a kappa of 1.00 +- 0.00 on 24 attributed samples" in " ".join(output.out.split())
    assert "Sampling: 100%" in output.err
    metrics = json.loads((tmp_path / "model/card.json").read_text())["measured"]
    assert (metrics["content agreement kappa"], metrics["content classifier accuracy"]) == (1, 1)

    set_match_counts(12)
    options = ["--data", tinted_images, "--num-images=24", "--output", tmp_path / "e"]
    assert run_cli("evaluate", tmp_path / "registry", "--model", tmp_path / "model", *options) == 0
    assert json.loads((tmp_path / "e/report.json").read_text())["agreement"]["kappa"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("match_counts", "step_limit", "stop_reason", "pattern"),
    [
        ((12, 12), None, "no-improvement", "kappa of 0.50, and 0.80 is needed.*doubling it to 2 steps"),
        ((3, 6, 9, 12), None, "limit", "its limit of 8 steps"),
        ((12,), 1, "configured", "Raise --max_train_steps"),
    ],
)
def test_a_content_mismatch_fails_the_run(
    default_flags, set_match_counts, tmp_path, match_counts, step_limit, stop_reason, pattern
):
    set_match_counts(*match_counts)
    assert_fails(main, default_flags(max_train_steps=step_limit), FAILURE, f"do not match the content.*{pattern}")
    report = load_report(tmp_path / "model")
    assert (report["status"], report["training"]["stop_reason"]) == ("content-mismatch", stop_reason)
    assert json.loads((tmp_path / "model/marks.json").read_text())["status"] == "learned"


@pytest.mark.parametrize(
    ("changes", "note"),
    [({"quality_model": "none"}, "is none"), ({"quality_model": "offline"}, "could not be loaded")],
)
def test_without_features_the_watermarks_decide(default_flags, set_match_counts, tmp_path, monkeypatch, changes, note):
    def fail_to_load(*_):
        raise ProvenanceError("the Hub is unreachable")

    monkeypatch.setattr(quality, "FeatureExtractor", fail_to_load)
    set_match_counts(0)
    assert main(default_flags(**changes)) == 0
    assert (report := load_report(tmp_path / "model"))["agreement"] is None
    assert note in report["agreement_note"]


def test_a_text_model_is_validated_between_stages_without_changing_its_lora(default_flags, tmp_path, monkeypatch):
    create_stock_pipeline("sd1", create_invertible_vae()).save_pretrained(tmp_path / "base")
    options = {"pretrained_model_name_or_path": tmp_path / "base", "resolution": 32, "use_lora": True, "rank": 2}
    options |= {"concepts": "ana,bo", "num_validation_images": 6, "lr_scheduler": "constant", "train_batch_size": 1}
    monkeypatch.setattr("diffusers_provenance.training.finetuning.preparation.choose_strength", lambda *_: (1.0, {}))
    report = assert_not_learned(main, default_flags(**options))
    assert (report["training"]["steps"], report["generic_prompts"]["total"]) == (2, 2)
    assert "0 of 2 samples of prompts that name no concept show the model" in report["reason"]
    assert len(list((tmp_path / "model/report/generic_samples").iterdir())) == 2
    assert_not_learned(main, default_flags(output_dir=tmp_path / "explicit", max_train_steps=2, **options))
    extended, explicit = (load_file(tmp_path / name / LORA_FILE) for name in ("model", "explicit"))
    torch.testing.assert_close(extended, explicit)


def test_new_labels_start_at_their_mean_activations_and_are_guided(default_flags, tinted_images, base_dir, tmp_path):
    options = {"unmarked": True, "learning_rate": 0, "head_learning_rate": 0, "num_validation_images": 1}
    assert main(default_flags(**options)) == 0
    pipeline, dataset = (
        WatermarkedLDMPipeline.from_pretrained(tmp_path / "model"),
        load_concept_dataset(str(tinted_images)),
    )
    assert pipeline.config.default_guidance_scale > 1
    base, activations = WatermarkedLDMPipeline.from_pretrained(base_dir).unet, []
    base.down_blocks[1].resnets[0].conv1.register_forward_hook(lambda *x: activations.append(x[2].mean(dim=(0, 2, 3))))
    for group in dataset.groups:
        base(2 * dataset.load_batch(group, (32, 32)) - 1, 200)
    biases = pipeline.unet.down_blocks[1].resnets[0].time_emb_proj.weight[:, -3:].T
    expected = torch.stack(activations) - torch.stack(activations).mean(dim=0)
    assert F.cosine_similarity(biases.flatten(), expected.flatten(), dim=0) > 0.9

    assert main(default_flags(output_dir=tmp_path / "unguided", guidance_scale=1, **options)) == 0
    assert not load_weights(tmp_path / "unguided")["down_blocks.1.resnets.0.time_emb_proj.weight"][:, -3:].any()


def test_guidance_extrapolates_from_the_mean_label_in_deep_blocks_at_high_noise():
    pipeline, mean_pipeline = create_conditional_pipeline(), create_conditional_pipeline()
    unet = mean_pipeline.unet
    embeddings = unet.time_embedding(unet.time_proj(torch.tensor([500]))) + unet.class_embedding.weight
    for block in (unet.down_blocks[1], unet.mid_block, unet.up_blocks[0]):
        for projection in (resnet.time_emb_proj for resnet in block.resnets):
            projection.bias.data = projection(F.silu(embeddings)).mean(dim=0)
            projection.weight.data.zero_()

    def predict_first_step(pipeline, step_count, **options):
        outputs = []
        options["callback_on_step_end"] = lambda *arguments: outputs.append(arguments[3]["noise_pred"]) or {}
        options["callback_on_step_end_tensor_inputs"] = ["noise_pred"]
        generate_images(pipeline, "ana", num_inference_steps=step_count, **options)
        return outputs[0]

    conditional, unconditional = predict_first_step(pipeline, 2), predict_first_step(mean_pipeline, 2)  # at t = 500
    pipeline.register_to_config(default_guidance_scale=3)
    torch.testing.assert_close(predict_first_step(pipeline, 2), 3 * conditional - 2 * unconditional)
    assert not torch.allclose(conditional, unconditional)
    assert torch.equal(predict_first_step(pipeline, 1), predict_first_step(pipeline, 1, guidance_scale=1))  # at t = 0
    with pytest.raises(ProvenanceError, match="guidance_scale must be finite"):
        pipeline("ana", guidance_scale=-1)
