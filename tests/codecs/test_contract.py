"""The contract of `Decoder` and `Codec`, for every registered codec and every latent decoder."""

from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL

from diffusers_provenance import Registry
from diffusers_provenance.codecs import CODEC_CLASSES, AudioScan, TileDecoder
from diffusers_provenance.codecs.latent.mapping import REENCODING_DECODER_CLASSES
from diffusers_provenance.codecs.latent.reencoding import ReencodingDecoder
from diffusers_provenance.codecs.learned import NetworkCodec
from diffusers_provenance.core.detector import Detector
from diffusers_provenance.core.keys import Key
from diffusers_provenance.media.audio.spectrograms import SILENCE, compute_log_mel, compute_stft
from diffusers_provenance.media.image.reading import load_image

from ..helpers.audio import create_music
from ..helpers.images import create_image_registry, create_photo, get_names
from ..helpers.latent_models import create_invertible_vae
from ..helpers.toy_codecs import ToyAudioCodec, ToyImageCodec

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
LATENT_TRAINING_SIZE = (96, 96)
CONCEPTS = [["ana"], ["bo"]]

CODECS = {name: cls.modality for name, cls in CODEC_CLASSES.items()}
CODECS |= {"toy-image": "image", "toy-audio": "audio"}
DECODERS = CODECS | {f"latent-{modality}": modality for modality in REENCODING_DECODER_CLASSES} | {"tile": "image"}
# A thumbnail, a larger image and a one-channel image have different layouts. The clips last 1 and 4.1 periods.
SHAPES = {"image": [(3, 96, 96), (3, 170, 210), (1, 96, 96)], "audio": [(1, 128, 64), (1, 525, 64)]}


def parametrize_cases(decoders):
    cases = [
        pytest.param(name, shape, id=f"{name}-{'x'.join(map(str, shape))}")
        for name, modality in decoders.items()
        for shape in SHAPES[modality]
    ]
    return pytest.mark.parametrize(("name", "shape"), cases)


@cache
def create_vae(modality):
    vae = create_invertible_vae()
    if modality == "image":
        return vae
    mono_vae = AutoencoderKL.from_config(vae.config, in_channels=1, out_channels=1, latent_channels=1).eval()
    weights = vae.state_dict()
    mono_vae.load_state_dict({name: weights[name][*map(slice, x.shape)] for name, x in mono_vae.state_dict().items()})
    return mono_vae


@cache
def create_decoder(name):
    if name in CODEC_CLASSES:
        is_trained = issubclass(CODEC_CLASSES[name], NetworkCodec)
        if is_trained or name == "polytope":  # the fixture's seed keeps the tests deterministic
            return Registry.from_pretrained(FIXTURES / f"{name}-registry").codec
        return CODEC_CLASSES[name].create()
    if name in CODECS:
        return {"toy-image": ToyImageCodec, "toy-audio": ToyAudioCodec}[name]()
    if name == "tile":
        return TileDecoder.from_stride(2)
    modality = DECODERS[name]
    basis = {"basis": torch.ones(1, 1)} if modality == "audio" else {}
    return REENCODING_DECODER_CLASSES[modality].from_autoencoder(create_vae(modality), LATENT_TRAINING_SIZE, **basis)


def create_detector(decoder):
    return Detector(
        create_image_registry().codebook, Key(bytes(32)), decoder.model_bit_count, decoder.concept_bit_count
    )


@cache
def create_batch(modality, shape):
    """Return two typical items, a grey or quiet item, and a blank item."""
    if modality == "audio":
        clips = np.concatenate([gain * create_music(seed, 5.3) for seed, gain in enumerate([1, 1, 0.03])])
        mels = compute_log_mel(compute_stft(torch.from_numpy(clips)))[:, None, : shape[1]]
        return torch.cat([mels, torch.full((1, *shape), SILENCE)])
    images = torch.cat([load_image(create_photo(seed, shape[:0:-1])).pixels for seed in range(3)])[:, : shape[0]]
    images[2] = images[2].mean(dim=0)
    return torch.cat([images, torch.tensor([0.9, 0.4, 0.3])[: shape[0], None, None].expand(1, *shape)])


def assert_close(actual, expected, tolerance=1e-4):
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


def get_tolerance(decoder):
    return 0.05 if isinstance(decoder, ReencodingDecoder) else 1e-4  # an encoder runs in bfloat16 where that is native


@parametrize_cases(DECODERS)
@torch.no_grad()
def test_a_batch_decodes_like_a_loop_and_a_blank_item_to_zeros(name, shape):
    decoder, batch = create_decoder(name), create_batch(DECODERS[name], shape)
    logits, searched = decoder.decode_logits(batch), decoder.search_alignments(batch)
    assert logits.shape == (len(batch), decoder.bit_count) == searched[:, 0].shape
    for index, item in enumerate(batch[1:3].split(1), start=1):
        assert_close(logits[index], decoder.decode_logits(item)[0], get_tolerance(decoder))
        assert_close(searched[index], decoder.search_alignments(item)[0], get_tolerance(decoder))
    assert logits[:2].any(dim=1).all()
    assert not logits[-1].any()
    assert not searched[-1].any()
    assert_close(decoder.decode_logits(batch, reference=batch), logits)


@parametrize_cases(DECODERS)
@torch.no_grad()
def test_a_scan_equals_the_separate_methods(name, shape):
    decoder, batch, indices = create_decoder(name), create_batch(DECODERS[name], shape), (1, 2)
    scan, searched = decoder.scan(batch), decoder.search_alignments(batch)
    assert_close(scan.logits, decoder.decode_logits(batch))
    for index, alignments in zip(indices, scan.search(indices), strict=True):
        rows, column_count = np.array([searched.shape[1] - 1, 0]), alignments.leading_logits.shape[1]
        assert_close(alignments.leading_logits, searched[index, :, :column_count], get_tolerance(decoder))
        assert_close(alignments.get_rows(rows), searched[index, rows], get_tolerance(decoder))
    payload, item_scan = torch.from_numpy(create_detector(decoder).get_payloads([["ana"]])), decoder.scan(batch[1:2])
    if isinstance(scan, AudioScan):
        presence = scan.compute_presence(1, payload, 3)
        assert presence.shape == (shape[1],)
        assert_close(presence, item_scan.compute_presence(0, payload, 3), get_tolerance(decoder))


@parametrize_cases(CODECS)
@torch.no_grad()
def test_a_batch_embeds_like_a_loop(name, shape):
    codec, batch = create_decoder(name), create_batch(DECODERS[name], shape)[1:3]
    payloads = torch.from_numpy(create_detector(codec).get_payloads(CONCEPTS))

    def compute_residuals(items, values):
        if CODECS[name] == "image":
            further = [marked - items for marked in islice(codec.iter_embeddings(items, values), 2)]
        else:
            further = [codec.compute_residual(items, values, 25, 7), codec.decode_band_gain(items)]
            further.append(codec.decode_audit_logits(items, payloads[0, : codec.model_bit_count]))
        return [codec.embed_payload(items, values) - items, *further]

    residuals = compute_residuals(batch, payloads)
    for index in range(2):
        expected = compute_residuals(batch[index, None], payloads[index, None])
        for actual_residual, expected_residual in zip(residuals, expected, strict=True):
            # Informed embedding amplifies rounding errors at a few pixels.
            assert (actual_residual[index] - expected_residual[0]).norm() <= 0.02 * expected_residual.norm()
    assert_close(codec.embed_payload(batch, payloads, strength=0.25) - batch, 0.25 * residuals[0], 1e-3)


@pytest.mark.parametrize("name", [name for name in DECODERS if name != "tile"])  # see test_tile.py
@torch.no_grad()
def test_each_item_round_trips_with_its_payload(name):
    decoder, modality = create_decoder(name), DECODERS[name]
    detector, batch = create_detector(decoder), create_batch(modality, SHAPES[modality][modality == "audio"])[:2]
    payloads = torch.from_numpy(detector.get_payloads(CONCEPTS))
    if name == "learned":  # the fixture is trained too briefly to work without informed embedding
        *_, marked = decoder.iter_embeddings(batch, payloads)
    elif name in CODECS:
        marked = decoder.embed_payload(batch, payloads)
    else:
        autoencoder = decoder.autoencoder_class(create_vae(modality))
        marked = autoencoder.decode(decoder.echo.embed_payload(autoencoder.encode(batch), payloads))
    for items, expected in ((marked, CONCEPTS), (batch, [[], []])):
        scan = decoder.scan(items)
        assert list(map(get_names, detector.detect_batch(scan.logits, fpr=1e-4, search=scan.search))) == expected


@parametrize_cases(CODECS)
def test_the_gradient_of_an_item_stays_in_that_item(name, shape):
    batch = create_batch(DECODERS[name], shape)[:2].clone().requires_grad_()
    create_decoder(name).decode_logits(batch)[0].square().sum().backward()
    assert batch.grad[0].any()
    assert not batch.grad[1:].any()
