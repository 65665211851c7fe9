"""The CUDA paths: `pytest -p tests.fake_gpu tests/on_gpu.py`. A real GPU is used if there is one."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from diffusers_provenance import DualMarkAudioPipeline, MirrorDiffusionPipeline, Registry, WatermarkedLDMPipeline
from diffusers_provenance.codecs import Decoder, EchoCodec, LearnedMelCodec, RippleCodec
from diffusers_provenance.codecs.dsp import fitting
from diffusers_provenance.codecs.dsp.image import resize
from diffusers_provenance.codecs.ranking import rank_codewords_on_device
from diffusers_provenance.core.statistics import normalize_logits
from diffusers_provenance.media.audio.reading import load_audio
from diffusers_provenance.media.image.reading import load_image
from diffusers_provenance.mirror import Ball, Cube, Polytope, Product, Simplex
from diffusers_provenance.pipelines.auto import load_pipeline
from diffusers_provenance.quickstart.synthetic_audio import write_synthetic_audio
from diffusers_provenance.training import codec, dualmark, mirror, promark
from diffusers_provenance.training.finetuning import preparation

from .helpers.audio import create_music
from .helpers.audio_models import create_stock_audio_pipeline
from .helpers.image_batches import create_mixed_batch
from .helpers.images import create_photo, create_tiny_pipeline, get_names
from .helpers.latent_models import create_invertible_vae, create_stock_pipeline
from .helpers.stored_formats import FORMAT_1, WATERMARKED_FILES
from .helpers.training import FAILURE, assert_fails, assert_not_learned, load_weights

pytestmark = pytest.mark.filterwarnings("error:the CPU took over", "ignore:.*expect unmarked samples")


@pytest.fixture
def devices(monkeypatch):
    """The device types of the batches that the decoders have scanned."""
    device_types = set()

    def record_device(scan):
        return lambda self, batch: device_types.add(batch.device.type) or scan(self, batch)

    for cls in (Decoder, EchoCodec, RippleCodec, LearnedMelCodec):
        monkeypatch.setattr(cls, "scan", record_device(cls.scan))
    return device_types


def test_the_device_rejects_cpu_operands_except_scalars_and_indices():
    x = torch.arange(3.0).cuda()
    assert (x[torch.tensor([2, 0])] + torch.tensor(1.0)).tolist() == [3, 1]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="device type for generator"):
        x.normal_(generator=torch.Generator())


def load_misaligned(file):
    """Return a flipped or time-shifted copy, which needs the alignment search, and the keywords for `attribute`."""
    if file.suffix in (".png", ".jpg"):
        return load_image(file).to_pil().transpose(Image.Transpose.FLIP_LEFT_RIGHT), {}
    stream = load_audio(file)
    return stream.read_all()[:, 1234:], {"sampling_rate": stream.rate}


@pytest.mark.parametrize(("directory", "file", "concept"), WATERMARKED_FILES)
def test_gpu_attribution_matches_the_cpu(directory, file, concept, devices):
    registry = Registry.from_pretrained(FORMAT_1 / directory)
    misaligned, options = load_misaligned(FORMAT_1 / file)

    def attribute_and_audit():
        results = [*registry.attribute([FORMAT_1 / file, misaligned], **options), registry.audit([FORMAT_1 / file])]
        return list(map(get_names, results)), [math.log(result.p_value) for result in results]

    names, log_p_values = attribute_and_audit()
    assert (names[0], devices) == ([concept], {"cuda"})
    registry.to("cpu")
    assert attribute_and_audit() == (names, pytest.approx(log_p_values, rel=0.1, abs=1))
    assert devices == {"cuda", "cpu"}


@pytest.mark.parametrize("kind", ["", "learned-", "polytope-", "audio-", "learned-mel-"])
def test_the_cpu_detects_a_watermark_embedded_on_a_gpu(kind, photo):
    registry = Registry.from_pretrained(FORMAT_1 / f"{kind}registry")
    is_audio = registry.codebook.modality == "audio"
    source, options = (create_music(0, 4, channels=2), {"sampling_rate": 16_000}) if is_audio else (photo, {})
    with torch.inference_mode(), torch.autocast("cuda"):  # as around a pipeline
        watermarked = registry.mark(source, "ana", **options)
    assert get_names(registry.to("cpu").attribute(watermarked, **options)) == ["ana"]
    assert np.abs(np.asarray(watermarked, float) - registry.mark(source, "ana", **options)).mean() < (
        1e-4 if is_audio else 0.1
    )


@pytest.mark.parametrize(("directory", "side"), [("registry", 48), ("registry", 160), ("learned-registry", 64)])
def test_informed_embedding_runs_on_a_gpu(directory, side):
    registry = Registry.from_pretrained(FORMAT_1 / directory)
    x = load_image(create_photo(1, (side, side))).composited_pixels.cuda()
    payload = registry.get_payloads(["ana"]).cuda()
    blind, *_, informed = map(registry.codec.decode_logits, registry.codec.iter_embeddings(x, payload))
    assert torch.cosine_similarity(informed, payload) > torch.cosine_similarity(blind, payload)


def test_a_downscale_factor_beyond_the_cuda_limit_is_supported(photo):
    registry = Registry.from_pretrained(FORMAT_1 / "learned-registry")
    assert registry.attribute(photo.resize((9000, 64))).verdict == "not-found"


@pytest.mark.parametrize("size", [(20, 25), (2, 3), (600, 9)])
def test_a_large_downscale_matches_the_cpu_within_one_level(size):
    x = load_image(create_photo(2, (800, 600))).composited_pixels
    torch.testing.assert_close(resize(x.cuda(), size).cpu(), resize(x, size), rtol=0, atol=1 / 255)


def test_a_batch_on_the_gpu_stays_there(registry, photo, two_threads):
    watermarked = registry.mark(load_image(photo).pixels.repeat(2, 1, 1, 1).cuda().half(), "bo")
    assert (watermarked.device.type, watermarked.dtype) == ("cuda", torch.float16)
    assert list(map(get_names, registry.attribute(watermarked))) == [["bo"]] * 2


class OperationCounter(TorchDispatchMode):
    """Counts the GPU's operations other than views, and those that return data to the host."""

    def __init__(self):
        super().__init__()
        self.operations, self.synchronizations, self.downloaded_shapes = Counter(), Counter(), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        inputs, outputs = ([x for x in tree_leaves(y) if isinstance(x, torch.Tensor)] for y in (args, result))
        if not op.is_view and any(x.is_cuda for x in inputs + outputs):
            self.operations[op] += 1
            if op is torch.ops.aten.nonzero.default or not any(x.is_cuda for x in outputs):
                self.synchronizations[op] += 1
                self.downloaded_shapes += [x.shape for x in outputs]
        return result


def test_the_operations_and_synchronizations_of_attribution_do_not_grow_with_the_batch():
    registry, images, expected = create_mixed_batch()
    registry = Registry.from_bytes(registry.to_bytes())  # on the GPU
    pixels, counters = torch.from_numpy(np.stack(images)).cuda(), [OperationCounter(), OperationCounter()]
    assert [sorted(get_names(x)) for x in registry.attribute(pixels)] == expected  # also uploads the constants
    for counter, count in zip(counters, (2, 3), strict=True):
        batch = pixels.repeat(count, 1, 1, 1)
        with counter:
            assert [sorted(get_names(x)) for x in registry.attribute(batch)] == expected * count
        assert counter.downloaded_shapes
        assert not any(set(images[0].size) <= set(shape) for shape in counter.downloaded_shapes)
    assert counters[0].operations == counters[1].operations
    assert counters[0].synchronizations == counters[1].synchronizations


def test_the_operations_and_synchronizations_of_marking_do_not_grow_with_the_batch(registry, monkeypatch):
    """The flat image fails every attempt, so the retries are counted too."""
    monkeypatch.setattr(fitting, "_STEP_COUNT", 1)
    monkeypatch.setattr(fitting, "list_fallback_psnrs", lambda psnr: [psnr])
    images = [create_photo(0, (136, 72)), create_photo(1, (136, 72)), Image.new("RGB", (136, 72), "grey")]
    pixels = torch.from_numpy(np.stack(images)).cuda().permute(0, 3, 1, 2).half() / 255
    counters = [OperationCounter() for _ in range(3)]
    for counter, count in zip(counters, (1, 2, 3), strict=True):  # the first call also uploads the constants
        batch = pixels.repeat(count, 1, 1, 1)
        with counter:
            marked = registry.handler.mark_batch(batch, [["ana"], ["bo"], ["cy"]] * count, None, lambda *_: None)
    assert [item is not None and item.is_cuda for item in marked] == [True, True, False] * 3
    assert not any(set(images[0].size) <= set(shape) for shape in counters[2].downloaded_shapes)
    assert counters[1].operations == counters[2].operations
    assert counters[1].synchronizations == counters[2].synchronizations
    assert list(map(get_names, registry.attribute(marked[:2]))) == [["ana"], ["bo"]]


def test_the_gpu_ranks_codewords_exactly_across_chunks():
    random = np.random.default_rng(0)
    packed, directions = random.integers(0, 256, (65_541, 16), np.uint8), normalize_logits(random.normal(size=(3, 100)))
    packed[-1, :13] = np.packbits(directions[1] > 0)
    actual = rank_codewords_on_device(torch.device("cuda"), directions, packed.view(np.uint64).T.copy(), 8)
    assert actual.tolist() == np.argsort(-directions @ np.unpackbits(packed, axis=1, count=100).T)[:, :8].tolist()


def test_a_batch_that_exceeds_the_gpu_memory_is_split(registry, monkeypatch):
    def scan_small_batch(self, batch, scan=EchoCodec.scan):
        if len(batch) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return scan(self, batch)

    monkeypatch.setattr(EchoCodec, "scan", scan_small_batch)
    marked = registry.mark_batch([create_photo(seed, (48, 48)) for seed in range(3)], ["ana", "bo", "cy"])
    assert list(map(get_names, registry.attribute(marked))) == [["ana"], ["bo"], ["cy"]]


def test_a_gpu_out_of_memory_error_falls_back_to_the_cpu(registry, photo, monkeypatch, tmp_path):
    def fail_on_gpu(method):
        def call(self, x):
            if x.is_cuda:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")
            return method(self, x)

        return call

    for name in ("decode_logits", "scan"):
        monkeypatch.setattr(EchoCodec, name, fail_on_gpu(getattr(EchoCodec, name)))
    photo.save(tmp_path / "in.png")
    with pytest.warns(RuntimeWarning, match="took over a file from cuda:0: CUDA out of memory$"):
        registry.mark_file(tmp_path / "in.png", tmp_path / "out.png", "bo")
        assert get_names(registry.attribute(tmp_path / "out.png")) == get_names(registry.audit(tmp_path)) == ["bo"]


def test_a_dataloader_worker_uses_the_cpu(registry):
    loader = DataLoader([0], num_workers=1, collate_fn=lambda _: registry.device.type, multiprocessing_context="fork")
    assert (registry.device.type, *loader) == ("cuda", "cpu")


@pytest.mark.parametrize("method_name", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
@pytest.mark.parametrize("kind", ["latent", "audio", "table"])
def test_an_offloaded_pipeline_matches_the_cpu(method_name, kind):
    pipe, options = {
        "latent": lambda: (create_tiny_pipeline(vae=create_invertible_vae()), {"output_type": "np"}),
        "audio": lambda: (
            DualMarkAudioPipeline.from_pipe(create_stock_audio_pipeline("audioldm")),
            {"prompt": "a", "audio_length_in_s": 0.2},
        ),
        "table": lambda: (load_pipeline(FORMAT_1 / "mirror-model"), {"prompt": "north"}),
    }[kind]()
    expected = pipe(num_inference_steps=2, generator=torch.manual_seed(0), **options)[0]
    getattr(pipe, method_name)()
    actual = pipe(num_inference_steps=2, generator=torch.manual_seed(0), **options)[0]
    np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())


def test_the_mirror_maps_stay_on_the_gpu():
    slabs = Polytope(torch.eye(3)[:, :2], -torch.ones(2), torch.ones(2))
    constraint, y = (
        Product([Ball(), Simplex(), Cube(), slabs], sizes=[3] * 4),
        torch.linspace(-2, 2, 24).view(2, 12).cuda(),
    )
    torch.testing.assert_close(constraint.to_dual(x := constraint.to_primal(y)), y, atol=1e-3, rtol=0)
    torch.testing.assert_close(constraint.log_det(y), constraint.log_det(y.cpu()).cuda())
    assert constraint.contains(x).all()


def has_updated_finite_weights(model, base):
    after, before = load_weights(model), load_weights(base)
    return all(x.isfinite().all() for x in after.values()) and not all(after[k].equal(x) for k, x in before.items())


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("image_directory")
    for index, name in enumerate(["ana", "bo"] * 2):
        (directory / name).mkdir(exist_ok=True)
        create_photo(index, (64, 64)).save(directory / name / f"{index}.png")
    return directory


def can_generate_in_float16(directory):
    pipe = WatermarkedLDMPipeline.from_pretrained(directory, dtype=torch.float16).to("cuda")
    images = pipe(pipe.labels[:1] or None, num_inference_steps=2, output_type="pt").images
    return images.is_cuda and images.std() > 0


@pytest.mark.parametrize(
    "extra_options",
    [{"mixed_precision": "fp16", "conditioning": "none"}, {"mixed_precision": "bf16", "use_lora": True}],
)
def test_a_pixel_model_trains_resumes_and_generates(flags, base_dir, tmp_path, extra_options):
    for steps in (1, 2):
        base_options = flags(
            max_train_steps=steps, checkpointing_steps=1, resume_from_checkpoint="latest", **extra_options
        )
        assert_not_learned(promark.main, base_options)
    assert has_updated_finite_weights(tmp_path / "model", base_dir)
    assert can_generate_in_float16(tmp_path / "model")


@pytest.mark.parametrize("extra_options", [{}, {"use_lora": True}])
def test_an_autoencoder_that_overflows_in_float16_runs_in_float32(flags, tmp_path, extra_options, monkeypatch):
    """SDXL's autoencoder overflows in this way."""
    monkeypatch.setattr(preparation, "choose_strength", lambda *_: (1.0, {}))  # it renders too few harmonics
    vae = create_invertible_vae()
    for layer in (vae.decoder.conv_in, vae.decoder.up_blocks[0].upsamplers[0].conv):
        layer.weight.detach().mul_(1e3)
    create_stock_pipeline("sdxl", vae).save_pretrained(tmp_path / "base")
    base_options = {"pretrained_model_name_or_path": tmp_path / "base", "resolution": 64, "num_inference_steps": 2}
    arguments = flags(mixed_precision="fp16", max_train_steps=1, mark_strength=1, **base_options, **extra_options)
    assert assert_not_learned(promark.main, arguments)["quality"]["samples"]["contrast"] > 1
    assert can_generate_in_float16(tmp_path / "model")


@pytest.mark.parametrize("family", ["audioldm", "audioldm2"])
def test_dualmark_trains_and_generates(flags, tmp_path, family):
    write_synthetic_audio(tmp_path / "clips", 2, 2)
    create_stock_audio_pipeline(family).save_pretrained(base := tmp_path / "base")
    base_options = {"pretrained_model_name_or_path": base, "train_data_dir": tmp_path / "clips", "registry": None}
    size_options = {
        "num_validation_images": None,
        "num_validation_samples": 1,
        "quality_model": None,
        "train_batch_size": 2,
        "max_train_steps": 2,
    }
    assert dualmark.main(flags(**base_options, **size_options, unmarked=True, mixed_precision="fp16")) == 0
    assert has_updated_finite_weights(tmp_path / "model", base)
    pipe = load_pipeline(tmp_path / "model", dtype=torch.float16).to("cuda")
    assert np.isfinite(pipe("harp", num_inference_steps=2, audio_length_in_s=0.5).audios).all()


def test_a_table_trains_and_generates(flags, tmp_path):
    np.save(tmp_path / "points.npy", np.random.default_rng(0).dirichlet([2, 4, 8], 200))
    base_options = [
        f"--train_data={tmp_path / 'points.npy'}",
        f"--output_dir={tmp_path / 'model'}",
        "--constraint=simplex",
    ]
    assert mirror.main([*base_options, "--max_train_steps=4", "--num_samples=50", "--mixed_precision=fp16"]) == 0
    rows = MirrorDiffusionPipeline.from_pretrained(tmp_path / "model").to("cuda")(batch_size=9).samples
    assert rows.min() >= 0 and rows.sum(axis=1) == pytest.approx(1)


def test_a_codec_trains(flags, image_directory, tmp_path):
    create_invertible_vae().save_pretrained(tmp_path / "vae")
    base_options = [
        f"--vae={tmp_path / 'vae'}",
        f"--train_data_dir={image_directory}",
        f"--output_dir={tmp_path / 'codec'}",
    ]
    size_options = ["--resolution=64", "--num_validation_images=2", "--max_train_steps=4", "--psnr=60"]
    assert_fails(
        codec.main, [*base_options, *size_options, "--mixed_precision=fp16"], FAILURE, "held-out images were attributed"
    )
    registry = Registry.create(model_id="m", concepts=["ana"], codec=tmp_path / "codec")
    assert registry.codec.embed_payload(torch.full((1, 3, 32, 32), 0.5), registry.get_payloads(["ana"])).std() > 0
