"""The cepstral covariance: a waveform-latent model's watermark, which is decoded without the autoencoder."""

from .calibration import calibrate_covariance
from .decoder import CovarianceDecoder
from .embedding import LatentCovariance
