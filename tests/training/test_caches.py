"""The caches of latents and prompt embeddings, and the inputs that a fine-tuning run gives its denoiser."""

import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from diffusers_provenance import ProvenanceError, WatermarkedLDMPipeline
from diffusers_provenance.media.dataset import ConceptDataset, load_concept_dataset
from diffusers_provenance.models.autoencoders import AutoencoderAdapter
from diffusers_provenance.models.backbones import create_backbone
from diffusers_provenance.training import tensor_cache
from diffusers_provenance.training.arguments import parse_arguments
from diffusers_provenance.training.finetuning.preparation import prepare_run
from diffusers_provenance.training.latent_cache import LatentCache, hash_samples
from diffusers_provenance.training.promark import ProMarkConfig, main
from diffusers_provenance.training.prompt_cache import PromptCache
from diffusers_provenance.training.stream import Example, SampleStream
from diffusers_provenance.training.tensor_cache import clear_cache
from diffusers_provenance.training.trainer import create_accelerator, train_model

from ..helpers.images import create_photo
from ..helpers.latent_models import create_invertible_vae, create_stock_pipeline
from ..helpers.training import USAGE_ERROR, assert_fails
from ..helpers.transformer_models import create_transformer_pipeline

EXAMPLE = Example(0, (16, 16), 0.0, False, 0.0)


@pytest.fixture
def create_latent_cache(tmp_path):
    (tmp_path / "data/ana").mkdir(parents=True)
    create_photo(0, (64, 64)).resize((32, 16)).save(tmp_path / "data/ana/0.bmp")

    def create_cache(autoencoder, data_directory=tmp_path / "data"):
        dataset = load_concept_dataset(str(data_directory))
        sources = {"source_digests": hash_samples(dataset), "source_sizes": dataset.check_readable((16, 16))}
        stream = SampleStream(dataset, (16, 16), 3, 0, True, quantize_offset=True, **sources)
        return LatentCache(autoencoder, tmp_path / "cache", stream), stream

    return create_cache


def test_cached_latents_are_specific_to_the_crop_and_the_files_content(create_latent_cache, tmp_path):
    autoencoder, changes = AutoencoderAdapter(create_invertible_vae()), [{}, {"crop_offset": 1.0}, {"size": (8, 16)}]
    examples = [EXAMPLE._replace(**change, is_flipped=flip) for change in changes for flip in (False, True)]
    for seed in range(2):
        create_photo(seed, (64, 64)).resize((32, 16)).save(tmp_path / "data/ana/0.bmp")
        cache, stream = create_latent_cache(autoencoder)
        cache.fill([*examples, EXAMPLE._replace(crop_offset=0.1)])
        for example in examples:
            assert torch.equal(cache.load([example]), autoencoder.encode(stream.load_sample(example)[None]))
    assert len(list((tmp_path / "cache").iterdir())) == 2 * len(examples)


def test_a_file_that_changes_during_a_run_leaves_no_stale_latents(create_latent_cache, tmp_path):
    autoencoder = AutoencoderAdapter(create_invertible_vae())
    cache, _ = create_latent_cache(autoencoder)  # its data set now has the old pixels in memory
    create_photo(1, (64, 64)).resize((32, 16)).save(tmp_path / "data/ana/0.bmp")
    with pytest.raises(ProvenanceError, match=r"0\.bmp changed during training"):
        cache.fill([EXAMPLE])
    cache, stream = create_latent_cache(autoencoder)
    assert torch.equal(cache.load([EXAMPLE]), autoencoder.encode(stream.load_sample(EXAMPLE)[None]))


def test_only_a_bounded_part_of_the_cache_stays_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_cache, "_MAX_RESIDENT_BYTES", 100_000)
    cache = tensor_cache.TensorCache(tmp_path, "namespace")
    for key in "abc":
        cache.save(key, {"x": torch.zeros(10_000)})
        assert cache.load(key)
    clear_cache(tmp_path)
    assert [key for key in "abc" if cache.load(key)] == ["a", "b"]


def test_cached_latents_are_specific_to_the_precision_and_the_weights(create_latent_cache, tmp_path):
    images, fine_tuned = torch.rand(1, 3, 24, 40, generator=torch.manual_seed(0)), create_invertible_vae()
    fine_tuned.encoder.conv_out.weight.data[-1] += 0.1
    autoencoders = [
        AutoencoderAdapter(create_invertible_vae(), autocast=True),
        AutoencoderAdapter(create_invertible_vae()),
        AutoencoderAdapter(create_invertible_vae().bfloat16()),
        AutoencoderAdapter(fine_tuned),
    ]
    for autoencoder in autoencoders:
        assert torch.equal(create_latent_cache(autoencoder)[0].encode(images), autoencoder.encode(images))
    assert len(list((tmp_path / "cache").iterdir())) == len(autoencoders)


def test_a_copy_of_the_data_and_of_the_autoencoder_shares_the_cache(create_latent_cache, tmp_path):
    expected = create_latent_cache(AutoencoderAdapter(create_invertible_vae()))[0].load([EXAMPLE])
    vae = create_invertible_vae()
    vae.register_to_config(shift_factor=0.0)  # as a FLUX pipeline needs it
    vae.encoder.register_forward_hook(hook := Mock(return_value=None))
    cache, _ = create_latent_cache(AutoencoderAdapter(vae), shutil.copytree(tmp_path / "data", tmp_path / "copy"))
    assert torch.equal(cache.load([EXAMPLE]), expected)
    assert hook.call_count == 0

    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    cache, _ = create_latent_cache(AutoencoderAdapter(vae))
    assert torch.equal(cache.load([EXAMPLE, EXAMPLE])[1:], expected)
    assert hook.call_count == 1
    (tmp_path / "cache/other.safetensors").touch()
    clear_cache(tmp_path / "cache")
    assert [file.name for file in (tmp_path / "cache").iterdir()] == ["other.safetensors"]


def create_text_backbone(family="sd1"):
    return create_backbone(WatermarkedLDMPipeline.from_pipe(create_stock_pipeline(family)))


def test_cached_embeddings_are_specific_to_the_text_encoder(tmp_path):
    backbones = [create_text_backbone() for _ in range(4)]
    token_id = backbones[0].pipeline.tokenizer("z").input_ids[1]
    backbones[1].pipeline.text_encoder.get_input_embeddings().weight.data[token_id, 0] += 1
    backbones[2].pipeline.tokenizer.model_max_length = 12
    for backbone in backbones:
        cached = PromptCache(backbone, tmp_path, Mock(), Mock()).load(["z"])
        torch.testing.assert_close(cached, backbone.encode_prompts(["z"]), rtol=0, atol=0)
    assert len(list(tmp_path.iterdir())) == 3


def test_a_missing_caption_restores_the_encoders_without_changing_the_random_state(tmp_path):
    restore, release = Mock(side_effect=lambda: torch.rand(1)), Mock()
    cache, state = PromptCache(create_text_backbone(), tmp_path, restore, release), torch.get_rng_state()
    cache.fill(["a", "b", "a"])
    cache.fill(["b"])
    cache.load(["b", "a"])
    assert (restore.call_count, release.call_count) == (1, 2)
    assert len(cache.load(["a", "c", "c"])["encoder_hidden_states"]) == 3
    assert (restore.call_count, release.call_count) == (2, 3)
    assert torch.equal(torch.get_rng_state(), state)


def test_embeddings_that_exceed_the_free_space_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4000))
    with pytest.raises(ProvenanceError, match=r"3 prompt embeddings take .* --no-cache_prompt_embeddings"):
        PromptCache(create_text_backbone(), tmp_path, Mock(), Mock()).fill(["a", "b", "c"])


@pytest.fixture
def prepare(flags, sdxl_options):
    """Returns the prepared run, and the function that trains it."""

    def prepare_sdxl_run(name, *extra_flags, **changes):
        config = parse_arguments(ProMarkConfig, [*flags(name, **sdxl_options | changes), *extra_flags])
        run = prepare_run(config, accelerator := create_accelerator(config))

        def train(task=run.task):
            train_model(config, task, accelerator)
            return task.model.state_dict()

        return run, train

    return prepare_sdxl_run


@pytest.mark.parametrize("family", ["sdxl", "qwen-image"])
def test_a_cached_run_and_its_resumption_equal_an_uncached_run(prepare, sdxl_options, family, tmp_path, monkeypatch):
    options = {"train_batch_size": 2, "checkpointing_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-2}
    if family != "sdxl":  # its embeddings have different lengths
        create_transformer_pipeline(family).save_pretrained(tmp_path / family)
        options["pretrained_model_name_or_path"] = tmp_path / family
    run, train = prepare("uncached", "--no-cache_prompt_embeddings", **options)
    loss = replace(run.loss, latents=None)
    uncached = train(replace(run.task, examples=loss.stream, compute_losses=loss, prepare_examples=None))

    run, train = prepare("cached", latent_cache_dir=tmp_path / "cache", **options)
    # The uncached run encodes its images in batches, which round differently.
    torch.testing.assert_close(expected := train(), uncached, rtol=0, atol=1e-6)
    assert run.loss.backbone.pipeline.text_encoder is None

    _, train = prepare("resumed", resume_from_checkpoint=tmp_path / "cached/checkpoint-2", **options)
    torch.testing.assert_close(train(), expected, rtol=0, atol=0)

    # With a warm cache, training needs no source file, no decoded image, no autoencoder and no text encoder.
    data_directory = shutil.copytree(sdxl_options["train_data_dir"], tmp_path / "data")
    run, train = prepare("warm", latent_cache_dir=tmp_path / "cache", train_data_dir=data_directory, **options)
    shutil.rmtree(data_directory)
    monkeypatch.setattr(ConceptDataset, "load_tensor", None)
    monkeypatch.setattr(AutoencoderAdapter, "encode", None)
    monkeypatch.setattr(run.loss.backbone, "encode_prompts", None)
    torch.testing.assert_close(train(), expected, rtol=0, atol=0)


def record_sdxl_inputs(run, train):
    """Return the latent size and the time ids of each example."""
    rows = []

    def record_inputs(_, args, kwargs):
        rows.extend((tuple(args[0].shape[2:]), ids) for ids in kwargs["added_cond_kwargs"]["time_ids"].tolist())

    run.task.model.register_forward_pre_hook(record_inputs, with_kwargs=True)
    train()
    return rows


def test_sdxl_gets_each_images_size_crop_and_bucket(prepare):
    run, train = prepare("model", train_batch_size=2, max_train_steps=6)
    sizes = {0: ((40, 40), (32, 32)), 1: ((44, 96), (24, 40)), 2: ((44, 96), (24, 40)), 3: ((50, 30), (40, 24))}
    examples, left_offsets = map(run.loss.stream.get_example, range(12)), set()
    for example, (latent_size, time_ids) in zip(examples, record_sdxl_inputs(run, train), strict=True):
        source_size, (height, width) = sizes[example.sample_index]
        assert latent_size == (height // 2, width // 2)
        assert time_ids == [*source_size, *run.loss.stream.get_crop_corner(example), height, width]
        left_offsets.add(time_ids[3])
    assert len(left_offsets) > 1


def test_a_checkpoint_without_a_stream_version_keeps_its_crops_and_captions(prepare, tmp_path):
    prepare("model", max_train_steps=1, checkpointing_steps=1)[1]()
    state = json.loads((path := tmp_path / "model/checkpoint-1/state.json").read_text())
    del state["recipe"]["stream version"], state["recipe"]["aspect_ratio_buckets"]
    path.write_text(json.dumps(state))
    with pytest.raises(ProvenanceError, match="cannot resume with --aspect_ratio_buckets"):
        prepare("model", resume_from_checkpoint="latest", aspect_ratio_buckets=True)
    for step_count in (2, 3):  # the second run resumes from the first one's checkpoint
        run, train = prepare(
            "model", resume_from_checkpoint="latest", max_train_steps=step_count, checkpointing_steps=1
        )
        assert record_sdxl_inputs(run, train) == [((16, 16), [32, 32, 0, 0, 32, 32])] * 4
        assert not run.loss.conditioning.unrelated_phrases
        assert run.loss.objective.config.layout == "echo"


def test_a_caption_without_a_concept_gets_its_own_samples_watermark(prepare, monkeypatch):
    loss = prepare("model", "--no-cache_prompt_embeddings", "--no-aspect_ratio_buckets")[0].loss
    loss = replace(loss, conditioning=replace(loss.conditioning, labels=[*loss.conditioning.labels, ("cy",)]))
    loss.objective.registry.add(["cy"])
    monkeypatch.setattr(loss.backbone, "encode_prompts", encode_prompts := Mock(wraps=loss.backbone.encode_prompts))
    monkeypatch.setattr(loss.objective, "prepare_batch", prepare_batch := Mock(wraps=loss.objective.prepare_batch))
    with torch.no_grad():
        loss(loss.backbone.denoiser, {"position": torch.arange(32)})
    captions, labels = [call.args[0][0] for call in encode_prompts.call_args_list], prepare_batch.call_args.args[1]
    assert "" in map(str.strip, captions[::2])
    assert ("cy",) in labels
    for position, (caption, label) in enumerate(zip(captions, labels, strict=True)):
        own_label = loss.stream.dataset.get_label(loss.stream.get_example(position).sample_index)
        assert label == (("cy",) if re.search(r"\bcy\b", caption) else own_label)


def test_buckets_can_be_disabled_and_need_a_latent_model(prepare, flags):
    run, _ = prepare("model", "--no-aspect_ratio_buckets")
    assert {run.loss.stream.get_example(position).size for position in range(8)} == {(32, 32)}
    assert run.loss.conditioning.unrelated_phrases
    assert_fails(main, flags(aspect_ratio_buckets=True), USAGE_ERROR, "--aspect_ratio_buckets needs a latent model")
