"""`watermark_pipeline`."""

import copy
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch
from diffusers import (
    AudioPipelineOutput,
    AutoPipelineForImage2Image,
    ImagePipelineOutput,
    StableDiffusionImg2ImgPipeline,
    StableDiffusionPipeline,
)
from diffusers.pipelines.ltx2.pipeline_output import LTX2PipelineOutput
from diffusers.utils import BaseOutput
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image

from diffusers_provenance import (
    CannotCarryMark,
    MirrorDiffusionPipeline,
    OutputLog,
    ProvenanceError,
    WatermarkedLDMPipeline,
    watermark_pipeline,
)

from ..helpers.audio import create_audio_registry, create_music
from ..helpers.images import create_image_registry, create_photo, get_names
from ..helpers.serving import EchoPipeline, create_served_pipeline
from ..helpers.video import create_frames

PROMPTS, CONCEPTS, EXPECTED_NAMES = ["a fox", "a cat"], ["bo", "ana"], [["bo"], ["ana"]]
OPTIONS = {"num_inference_steps": 2, "height": 48, "width": 48}

get_shared_pipeline = cache(create_served_pipeline)


@pytest.fixture(autouse=True)
def seed_sampling():
    torch.manual_seed(0)


@pytest.fixture
def stock():
    return get_shared_pipeline("sd1")[0]


@pytest.fixture
def pipeline(stock, registry):
    return watermark_pipeline(stock, registry)


def list_names(registry, batch, **options):
    return [sorted(get_names(result)) for result in registry.attribute_batch(batch, **options)]


@pytest.mark.parametrize(
    ("family", "output_type", "dtype"),
    [("sd1", "pil", torch.float32), ("sd1", "np", torch.float16), ("flux-schnell", "pt", torch.bfloat16)],
)
def test_each_image_gets_its_concept_and_keeps_its_type(registry, family, output_type, dtype):
    stock, options, _ = create_served_pipeline(family)
    pipeline = watermark_pipeline(stock, registry).to(dtype=dtype)
    options |= {"output_type": output_type, "return_dict": False}
    output, original = pipeline(PROMPTS, concepts=["bo", ["ANA"]], **options), stock(PROMPTS, **options)
    assert isinstance(pipeline, type(stock))
    assert list_names(registry, output[0]) == EXPECTED_NAMES
    assert list_names(registry, original[0][:1]) == [[]]
    assert (type(output[0]), output[1:]) == (type(original[0]), original[1:])
    assert getattr(output[0], "dtype", None) == getattr(original[0], "dtype", None)


@pytest.mark.parametrize(("output_type", "return_dict"), [("pil", True), ("np", False), ("pt", True)])
def test_each_frame_of_a_video_gets_its_concept(registry, output_type, return_dict):
    stock, options, _ = get_shared_pipeline("animatediff")
    options = options | {"output_type": output_type, "return_dict": return_dict, "num_frames": 2}
    videos = watermark_pipeline(stock, registry)(PROMPTS, concepts=CONCEPTS, **options)[0]
    assert [list_names(registry, frames) for frames in videos] == [[names] * 2 for names in EXPECTED_NAMES]


def test_a_trained_model_keeps_its_default_arguments(registry):
    stock = WatermarkedLDMPipeline.from_pipe(create_served_pipeline("sana")[0])
    (image,) = watermark_pipeline(stock, registry)("a fox", concepts="bo", num_inference_steps=1).images
    assert image.size == stock.sample_shape


def test_each_audio_clip_gets_its_concept():
    registry, (stock, options, _) = create_audio_registry(), create_served_pipeline("audioldm2")
    (audios,) = watermark_pipeline(stock, registry)(PROMPTS, concepts=CONCEPTS, return_dict=False, **options)
    assert list_names(registry, audios, sampling_rate=16_000) == EXPECTED_NAMES


def test_a_modular_pipeline_marks_every_form_of_output(registry):
    stock, options, _ = create_served_pipeline("modular-sdxl")
    pipeline, options = watermark_pipeline(stock, registry, concept="bo"), options | {"prompt": "a fox"}
    images = pipeline(**options).images + pipeline(**options, output=["images", "latents"])["images"]
    images += pipeline(**options, image=create_photo(0, (48, 48)), strength=0.5, output="images", concepts=["ana"])
    assert list_names(registry, images) == [["bo"], ["bo"], ["ana"]]
    for change in ({"output": "latents"}, {"output_type": "latent"}):
        with pytest.raises(ProvenanceError, match="unmarked samples"):
            pipeline(**options, **change)


def test_video_with_sound_needs_both_registries(registry):
    audio_registry, stock = create_audio_registry(seed=2), EchoPipeline()
    frames, audio = create_frames(0, 2), torch.from_numpy(create_music(0, 2, 24_000, channels=2))[None]
    with pytest.raises(ProvenanceError, match="no audio registry"):
        watermark_pipeline(stock, registry, sampling_rate=24_000)(LTX2PipelineOutput([frames], audio), concepts="bo")
    pipeline = watermark_pipeline(stock, [registry, audio_registry], concept="bo")
    with pytest.raises(ProvenanceError, match="sampling_rate="):
        pipeline(AudioPipelineOutput(audio))
    pipeline.sample_rate = 24_000
    output = pipeline(LTX2PipelineOutput([frames], audio))
    assert list_names(registry, output.frames[0]) == [["bo"]] * 2
    assert list_names(audio_registry, output["audio"], sampling_rate=24_000) == [["bo"]]


def test_a_signed_tensor_keeps_its_range(registry):
    pixels = torch.from_numpy(np.array(create_photo(0, (96, 96)))).permute(2, 0, 1)[None] / 127.5 - 1
    with torch.inference_mode():
        marked = watermark_pipeline(EchoPipeline(), registry)(pixels.clone(), concepts=["bo"])
    assert (marked - pixels).abs().mean() < 0.05
    assert list_names(registry, marked / 2 + 0.5) == [["bo"]]


def test_a_marked_source_gets_the_new_concept_too(registry):
    output = ImagePipelineOutput([registry.mark(create_photo(0, (192, 192)), "ana")])
    (image,) = watermark_pipeline(EchoPipeline(), registry)(output, concepts=["bo"]).images
    assert "bo" in get_names(registry.attribute(image))


def test_noise_that_mark_refuses_is_marked_again(registry):
    noise = np.random.default_rng(0).normal(0.5, 0.3, (1, 32, 32, 3)).clip(0, 1)
    with pytest.raises(CannotCarryMark):
        registry.mark(noise, "bo")
    assert list_names(registry, watermark_pipeline(EchoPipeline(), registry)(noise, concepts="bo")) == [["bo"]]


def test_a_video_may_have_blank_frames_but_not_only_those(registry):
    pipeline, blank = watermark_pipeline(EchoPipeline(), registry, concept="bo"), Image.new("RGB", (160, 128))
    (frames,) = pipeline([[blank, *create_frames(0, 1)]])
    assert list_names(registry, frames[1:]) == [["bo"]]
    with pytest.raises(CannotCarryMark, match="output 0"):
        pipeline([[blank.resize((8, 8))] * 2])


@dataclass
class PreviewOutput(BaseOutput):
    images: list
    previews: list


def test_an_output_that_would_be_unmarked_is_an_error(registry):
    pipeline, photo = watermark_pipeline(EchoPipeline(), registry, concept="bo"), create_photo(0, (96, 96))
    outputs = {
        "output 1 of 'images'": ImagePipelineOutput([photo, photo.resize((8, 8))]),
        "unmarked images in 'previews'": PreviewOutput([photo], [photo]),
        "returned no images": {"image_embeds": torch.zeros(1, 8)},
        "is not decoded image": ImagePipelineOutput(torch.zeros(1, 16, 64)),
        "use return_dict=True": ([photo], torch.zeros(1, 16_000)),
    }
    for message, output in outputs.items():
        with pytest.raises(ProvenanceError, match=message):
            pipeline(output)


def test_invalid_arguments_are_refused_before_sampling(pipeline, registry):
    registry.update("cy", revoke=True)
    calls = {"pass concepts=": None, "'dee'": ["dee"], "revoked": ["cy"], "got 0": [[]], "got a dict": {"ana": 1}}
    for message, concepts in calls.items():
        with pytest.raises(ProvenanceError, match=message):
            pipeline(concepts=concepts)  # without a prompt, sampling would raise another error
    with pytest.raises(ProvenanceError, match="unmarked samples"):
        pipeline(concepts=["ana"], output_type="latent")
    with pytest.raises(ProvenanceError, match="each of the 2 outputs, got 1"):
        pipeline("a fox", concepts=["ana"], num_images_per_prompt=2, **OPTIONS)
    with pytest.raises(ProvenanceError, match="one for each modality"):
        watermark_pipeline(pipeline, [registry, create_image_registry(seed=1)])
    with pytest.raises(ProvenanceError, match="a Diffusers pipeline"):
        watermark_pipeline(pipeline.unet, registry)


def test_concurrent_calls_equal_sequential_calls(stock, registry):
    pipelines, barrier = [watermark_pipeline(stock, registry) for _ in range(2)], threading.Barrier(4)

    def generate_image(index):
        options = OPTIONS | {"num_inference_steps": 2 + index, "generator": torch.Generator().manual_seed(index)}
        return pipelines[index % 2]("a fox", concepts=[CONCEPTS[index // 2]], output_type="np", **options).images[0]

    with ThreadPoolExecutor(4, initializer=barrier.wait) as pool:
        images = list(pool.map(generate_image, range(4)))
    np.testing.assert_allclose(images, list(map(generate_image, range(4))), atol=1e-3)
    assert list_names(registry, images) == [["bo"], ["bo"], ["ana"], ["ana"]]


@pytest.mark.parametrize(
    "derive_pipeline",
    [
        copy.copy,
        copy.deepcopy,
        lambda pipeline: StableDiffusionPipeline.from_pipe(pipeline),
        lambda pipeline: WatermarkedLDMPipeline.from_pipe(pipeline),
        lambda pipeline: type(pipeline).from_pipe(pipeline=pipeline),
    ],
)
def test_a_derived_pipeline_is_watermarked(pipeline, registry, derive_pipeline):
    derived = derive_pipeline(pipeline)
    registry.add(["dee"])
    assert list_names(registry, derived("a fox", concepts=["dee"], **OPTIONS).images) == [["dee"]]


@pytest.mark.parametrize("target_class", [StableDiffusionImg2ImgPipeline, AutoPipelineForImage2Image])
def test_from_pipe_keeps_the_concept_of_project(stock, registry, target_class):
    derived = target_class.from_pipe(MirrorDiffusionPipeline.project(stock, registry, "cy"))
    images = derived("a fox", create_photo(0, (48, 48)), num_inference_steps=2).images
    assert list_names(registry, images) == [["cy"]]
    assert type(target_class.from_pipe(stock)) is StableDiffusionImg2ImgPipeline


def test_no_other_route_is_silently_unmarked_or_exposes_the_key(pipeline, stock, tmp_path):
    for save in (pipeline.save_pretrained, pipeline.push_to_hub):
        with pytest.raises(ProvenanceError, match="unmarked images"):
            save(str(tmp_path))
    assert not any(tmp_path.iterdir())
    with pytest.raises(ProvenanceError, match="secret key"):
        pickle.dumps(pipeline)
    with pytest.raises(ProvenanceError, match="no registry"):
        pipeline.from_pipe(stock)("a fox", concepts=["ana"])
    with pytest.warns(UserWarning, match="unmarked samples"):
        StableDiffusionPipeline(**pipeline.components, requires_safety_checker=False)
    assert pipeline.config == stock.config


@pytest.mark.filterwarnings("error:.*unmarked samples")
def test_lora_offloading_and_compilation_work(registry):
    pipeline, donor = watermark_pipeline(create_served_pipeline("sd1")[0], registry), create_served_pipeline("sd1")[0]
    donor.unet.add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    pipeline.load_lora_weights({f"unet.{name}": x for name, x in get_peft_model_state_dict(donor.unet).items()})
    pipeline.vae.decoder = torch.compile(pipeline.vae.decoder, backend=lambda graph, inputs: graph)
    pipeline.enable_model_cpu_offload(device="cpu")
    with torch.compiler.set_stance("force_eager"):
        assert list_names(registry, pipeline("a fox", concepts=["bo"], **OPTIONS).images) == [["bo"]]
    assert pipeline.get_active_adapters() == ["default_0"]
    assert {"prompt", "concepts"} <= inspect.signature(pipeline.__call__).parameters.keys()


def test_the_log_names_each_output_and_a_saved_image_is_declared_generated(registry, tmp_path):
    pipeline = watermark_pipeline(EchoPipeline(), registry, output_log=tmp_path / "outputs.sqlite")
    output = pipeline(ImagePipelineOutput([create_photo(seed, (128, 128)) for seed in range(2)]), concepts=CONCEPTS)
    output.images[1].save(path := tmp_path / "cat.png")
    (match,) = registry.attribute(path, output_log=OutputLog(tmp_path / "outputs.sqlite")).concepts
    assert [item.id for item in match.outputs] == output.output_ids[1:]
    assert len(output) == 1
    assert b"trainedAlgorithmicMedia" in path.read_bytes()
