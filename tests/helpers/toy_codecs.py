"""Minimal spread-spectrum codecs, with bit counts that differ from those of the built-in codecs."""

import math

import torch

from diffusers_provenance.codecs import AudioCodec, ImageCodec
from diffusers_provenance.codecs.dsp.mel import extract_features


def create_carriers(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


class ToyImageCodec(ImageCodec):
    model_bit_count, concept_bit_count = 20, 70

    amplitude: float = 0.03

    def embed_payload(self, batch, payloads, *, strength=1.0):
        pattern = torch.einsum("bi,ihw->bhw", payloads, create_carriers(self.bit_count, *batch.shape[2:]))
        return batch.lerp((batch + self.amplitude * pattern[:, None] / self.bit_count**0.5).clamp(0, 1), strength)

    def decode_logits(self, batch, *, reference=None):
        detail = batch - batch.roll(1, -1)
        return torch.einsum("bchw,ihw->bi", detail, create_carriers(self.bit_count, *batch.shape[2:]))


class ToyAudioCodec(AudioCodec):
    model_bit_count, concept_bit_count = 24, 72

    def create_patterns(self, frame_count, start_frame):
        cycles = torch.arange(6, 22)[:, None] * (start_frame + torch.arange(frame_count)) / 128
        return torch.einsum("ikm,kt->itm", create_carriers(self.bit_count, 16, 64), torch.cos(2 * math.pi * cycles))

    def compute_pattern(self, payloads, frame_count, start_frame):
        patterns = self.create_patterns(frame_count, start_frame)
        return torch.einsum("bi,itm->btm", payloads, patterns)[:, None] / (8 * self.bit_count) ** 0.5

    def decode_logits(self, batch, *, reference=None):
        patterns = self.create_patterns(batch.shape[2], 0)
        return torch.einsum("bctm,itm->bi", extract_features(batch, reference), patterns)
