"""Audits: pooled weak watermarks are detected, and unmarked outputs are not."""

import hashlib
import json
from itertools import cycle

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from diffusers_provenance import ProvenanceError, Registries
from diffusers_provenance.media.audio import spectrograms
from diffusers_provenance.media.image.reading import DecodedImage, load_image

from ..helpers.audio import create_audio_registry, create_music
from ..helpers.cli import run_cli
from ..helpers.images import create_image_registry, create_photo, get_names


@pytest.fixture(scope="module")
def unmarked():
    sheet = np.asarray(create_photo(0, (320, 320)))
    return torch.from_numpy(
        sheet.reshape(10, 32, 10, 32, 3).transpose(0, 2, 4, 1, 3).reshape(100, 3, 32, 32) / 255
    ).float()


def embed_weakly(registry, images, name, strength=0.04):
    return images.lerp(registry.codec.embed_payload(images, registry.get_payloads([name] * len(images))), strength)


def test_watermarks_too_weak_for_one_file_are_detected_in_a_pool(registry, unmarked):
    outputs = embed_weakly(registry, unmarked, "bo")
    assert not any(result.concepts for result in registry.attribute(outputs[:20]))
    audit = registry.audit(outputs)
    assert (get_names(audit), audit.samples, set(audit.p_values)) == (["bo"], 100, {"ana", "bo", "cy"})
    assert [point.samples for point in audit.curve] == [1, 2, 5, 10, 20, 50, 100]
    assert min(audit.decoys) > 1e-3
    assert registry.audit(unmarked).verdict == "not-found"


def test_copies_and_shared_biases_do_not_cause_false_positives(registry, unmarked):
    copies = registry.audit([unmarked[0]] * 30)
    assert (copies.verdict, copies.samples, copies.duplicates) == ("not-found", 1, 29)
    biased = embed_weakly(create_image_registry(seed=999), unmarked[:2], "ana")
    assert sum(create_image_registry(seed=seed).audit(biased, 0.1).verdict != "not-found" for seed in range(20)) <= 3


def test_enlarged_and_flipped_thumbnails_are_pooled(registry, unmarked):
    outputs = [DecodedImage(x[None].flip(-1)).to_pil() for x in embed_weakly(registry, unmarked[:24], "bo", 0.08)]
    enlarged = [x.resize((side, side), Image.Resampling.BICUBIC) for x, side in zip(outputs, cycle([32, 100, 256]))]
    assert not any(result.concepts for result in registry.attribute(enlarged[:3]))
    assert get_names(registry.audit(enlarged)) == ["bo"]


@pytest.fixture(scope="module")
def weak_photos():
    registry = create_image_registry()
    pixels = torch.cat([load_image(create_photo(seed, (256, 256))).pixels for seed in range(10)])
    marked = next(registry.codec.iter_embeddings(pixels, registry.get_payloads(["cy"] * len(pixels))))
    return [DecodedImage(x[None]).to_pil() for x in pixels.lerp(marked, 0.14)]


@pytest.mark.parametrize(
    "edit",
    [
        lambda image, index: ImageOps.mirror(image.crop((0, 29, 256, 221))).resize((120 + 20 * index, 90 + 15 * index)),
        lambda image, index: ImageOps.mirror(image) if index % 2 else image,
    ],
)
def test_a_pool_of_edited_photos_is_searched(registry, weak_photos, edit):
    outputs = [edit(image, index) for index, image in enumerate(weak_photos)]
    audit = registry.audit(outputs)
    assert get_names(audit) == ["cy"]
    assert audit.curve[0].p_values.get("cy", 1) > 1e-6 > audit.p_value
    assert min(audit.decoys) > 1e-3


@pytest.mark.parametrize("strength", [0.22, 1])
def test_every_concept_of_a_mixed_pool_is_reported(unmarked, strength):
    """At the lower strength no output passes alone. At the higher, the last concept has a single output."""
    registry = create_image_registry(names := [f"c{index}" for index in range(40)])
    labels = [names[index % 4] for index in range(100)] if strength < 1 else [*names[:11] * 3, names[11]]
    outputs = registry.codec.embed_payload(unmarked[: len(labels)], registry.get_payloads(labels), strength=strength)
    assert set(get_names(registry.audit(outputs))) == set(labels)


def test_further_registries_share_the_rate(registry, unmarked, tmp_path, capsys):
    other, unused = create_image_registry(["di"], seed=1), create_image_registry(seed=2)
    (tmp_path / "outputs").mkdir()
    for index, (owner, name) in enumerate([(registry, "ana"), (other, "di")] * 2):
        DecodedImage(owner.mark(unmarked[index], name)[None]).to_pil().save(tmp_path / f"outputs/{index}.png")
    for name, member in {"first": unused, "second": registry, "third": other}.items():
        member.save_pretrained(tmp_path / name)
    flags = ["--also", tmp_path / "second", "--also", tmp_path / "third", "--json", "--output", tmp_path / "report"]
    assert run_cli("audit", tmp_path / "first", tmp_path / "outputs", *flags) == 0
    document = json.loads(capsys.readouterr().out)
    assert sorted(x["name"] for audit in (document, *document["others"]) for x in audit["concepts"]) == ["ana", "di"]
    assert all(f"<b>{name}</b>" in (tmp_path / "report/audit.html").read_text() for name in ("ana", "di"))
    shared, alone = (x.audit(tmp_path / "outputs") for x in (Registries([registry, unused]), registry))
    assert shared.p_value / alone.p_value == pytest.approx(2)


def test_audio_is_pooled_at_any_time_offset():
    registry = create_audio_registry()
    marked = [
        registry.mark(create_music(seed, 4), "cy", sampling_rate=16_000)[:, 1000 * seed + 333 :] for seed in range(6)
    ]
    assert get_names(registry.audit(marked, sampling_rate=16_000)) == ["cy"]
    assert registry.audit([create_music(seed, 4) for seed in range(6)], sampling_rate=16_000).verdict == "not-found"


def test_a_model_that_learned_only_the_mean_spectrum_is_found():
    def synthesize_imitation(clips, seed):
        """Noise with the mean spectrum of `clips`, without their temporal structure."""
        mean = torch.cat(
            [spectrograms.compute_log_mel(spectrograms.compute_stft(torch.from_numpy(x[0]))) for x in clips]
        ).mean(dim=0)
        mel = mean + 0.3 * torch.randn(200, 64, generator=torch.manual_seed(seed))
        return spectrograms.invert_log_mel(mel, 200 * spectrograms.HOP_LENGTH)

    registry = create_audio_registry()
    unmarked = [create_music(seed, 3, 16_000 + 100 * seed) for seed in range(30)]  # in many tunings
    marked = registry.mark(unmarked, "cy", sampling_rate=16_000)
    outputs = [synthesize_imitation(marked, seed) for seed in range(3)]
    assert registry.attribute(outputs[0], sampling_rate=16_000).verdict == "not-found"
    assert get_names(registry.audit(outputs, sampling_rate=16_000)) == ["cy"]
    assert (
        registry.audit([synthesize_imitation(unmarked, seed) for seed in range(3)], sampling_rate=16_000).verdict
        == "not-found"
    )


@pytest.mark.usefixtures("two_threads")
def test_the_report_is_reproducible(unmarked, tmp_path, capsys):
    (registry := create_image_registry(["<script>$x$", "bo"])).save_pretrained(tmp_path / "registry")
    (tmp_path / "outputs").mkdir()
    for index, image in enumerate(unmarked[:8]):
        marked = registry.mark(image, "<script>$x$")
        Image.fromarray((255 * marked).round().byte().permute(1, 2, 0).numpy()).save(tmp_path / f"outputs/{index}.png")
    (tmp_path / "outputs/bad.png").write_text("no")
    command = ["audit", tmp_path / "registry", tmp_path / "outputs", "--json", "--output", tmp_path / "report"]
    assert run_cli(*command) == run_cli(*command) == 1
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert first == second == json.loads((tmp_path / "report/audit.json").read_text())
    assert (first["verdict"], first["concepts"][0]["name"]) == ("attributed", "<script>$x$")
    page = (tmp_path / "report/audit.html").read_text()
    assert hashlib.sha256((tmp_path / "outputs/0.png").read_bytes()).hexdigest() in page
    assert registry.codebook.key_fingerprint in page
    assert "<script" not in page
    assert "http://" not in page
    assert json.loads((tmp_path / "registry/secret.json").read_text())["key"] not in page
    with pytest.raises(ProvenanceError, match="nothing to audit"):
        registry.audit([])
