"""A waveform autoencoder that renders every mel band, and costs almost nothing."""

import torch
import torch.nn.functional as F
from diffusers import AutoencoderOobleck
from diffusers.models.autoencoders.autoencoder_oobleck import AutoencoderOobleckOutput, OobleckDecoderOutput
from diffusers.models.autoencoders.autoencoder_oobleck import OobleckDiagonalGaussianDistribution as Distribution

from diffusers_provenance.media.audio import spectrograms

FRAMES_PER_LATENT = 4


class ChannelVocoder(AutoencoderOobleck):
    """Its channels are the levels of the mel bands, which it applies to a fixed noise. It is stereo, at 16 kHz."""

    def encode(self, x):
        mel = spectrograms.compute_log_mel(spectrograms.compute_stft(x.mean(dim=1)))
        mean = (F.avg_pool1d(mel.mT, FRAMES_PER_LATENT) + 4) / 2
        return AutoencoderOobleckOutput(Distribution(torch.cat([mean, torch.full_like(mean, -30)], dim=1)))

    def decode(self, z):
        length = z.shape[2] * self.hop_length
        noise = torch.randn(length, generator=torch.Generator().manual_seed(0))
        spectrum = spectrograms.compute_stft(noise)
        log_gain = F.interpolate(2 * z - 4, len(spectrum), mode="linear").mT - spectrograms.compute_log_mel(spectrum)
        samples = spectrograms.compute_waveform_residual(spectrum, log_gain.exp().log1p(), length)
        return OobleckDecoderOutput(samples[:, None].expand(-1, 2, -1))


def create_channel_vocoder():
    shape = {"encoder_hidden_size": 2, "decoder_channels": 2, "channel_multiples": [1], "downsampling_ratios": [640]}
    return ChannelVocoder(**shape, sampling_rate=spectrograms.SAMPLING_RATE).eval()
