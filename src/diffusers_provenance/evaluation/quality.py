"""Quality metrics: PSNR against an original, and KID against a reference set."""

from collections.abc import Callable, Sequence
from itertools import batched

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from transformers import AutoModel

from ..core import ProvenanceError, track_progress
from ..runtime import has_native_bf16
from .audio_quality import compute_band_statistics

type FeatureFunction = Callable[[Sequence[Tensor]], Tensor]

BAND_STATISTICS = "band-statistics"  # the name of the audio features, which need no download
MIN_KID_SAMPLE_COUNT = 3
_IMAGENET_MEAN, _IMAGENET_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


def compute_psnr(x: Tensor, y: Tensor) -> Tensor:
    """Return the PSNR in dB, at most 100, of each pair in two batches of images in [0, 1]."""
    return -10 * (x - y).square().flatten(1).mean(dim=1).clamp(min=1e-10).log10()


def compute_image_statistics(images: Sequence[Tensor]) -> dict[str, float]:
    """Return mean statistics, in 8-bit levels, that reveal blur, noise and colour casts without a feature model."""
    rows = [[x.mean(), x.std(), (x - x.mean(0)).square().mean().sqrt(), x.mean(0).diff().abs().mean()] for x in images]
    names = ("brightness", "contrast", "colourfulness", "detail")
    return dict(zip(names, (255 * torch.tensor(rows).mean(dim=0)).tolist(), strict=True))


class FeatureExtractor:
    """Computes the pooled output of a Transformers image model, such as DINOv2, at 224 x 224 pixels.

    Args:
        name: The model's directory or Hub id.
        device: The device that runs the model.

    Raises:
        ProvenanceError: The model cannot be loaded.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        try:
            self._model = AutoModel.from_pretrained(name, use_safetensors=True).to(device).eval()
        except (OSError, ValueError) as error:
            raise ProvenanceError(f"cannot load the feature model {name}: {str(error).splitlines()[0]}") from error

    @torch.no_grad()
    def __call__(self, images: Sequence[Tensor]) -> Tensor:
        """Return float64 features `(images, dimensions)` of images `(channels, height, width)` in [0, 1]."""
        features, device = [], self._model.device
        for batch in track_progress(list(batched(images, 8, strict=False)), "Measuring quality"):
            resized = torch.cat([F.interpolate(x[None], (224, 224), mode="bicubic", antialias=True) for x in batch])
            pixels = (resized.clamp(0, 1) - _IMAGENET_MEAN) / _IMAGENET_STD
            with torch.autocast(device.type, torch.bfloat16, has_native_bf16(device)):
                features.append(self._model(pixel_values=pixels.to(device)).pooler_output.flatten(1).cpu())
        return torch.cat(features).double()


def load_feature_extractor(name: str, device: torch.device) -> FeatureFunction:
    """Return the function that computes KID features: `BAND_STATISTICS`, or else the image model `name`."""
    return compute_band_statistics if name == BAND_STATISTICS else FeatureExtractor(name, device)


def _compute_kernel(x: Tensor, y: Tensor) -> Tensor:
    return (x @ y.T / x.shape[1] + 1) ** 3


def compute_kid(samples: Tensor, reference: Tensor) -> tuple[float, Tensor]:
    """Compute the unbiased Kernel Inception Distance between two sets of features `(count, dimensions)`.

    Returns:
        The distance, and its leave-one-out value for each row of `samples`.

    Raises:
        ProvenanceError: `samples` has fewer than 3 rows, or `reference` fewer than 2.
    """
    n, m = len(samples), len(reference)
    if n < MIN_KID_SAMPLE_COUNT or m < 2:
        raise ProvenanceError(f"KID needs at least 3 samples and 2 reference samples, got {n} and {m}")
    within = _compute_kernel(samples, samples).fill_diagonal_(0).sum(dim=1)
    cross = _compute_kernel(samples, reference).mean(dim=1)
    constant = _compute_kernel(reference, reference).fill_diagonal_(0).sum() / (m * (m - 1))
    value = within.sum() / (n * (n - 1)) - 2 * cross.mean() + constant
    leave_one_out = (within.sum() - 2 * within) / ((n - 1) * (n - 2)) - 2 * (cross.sum() - cross) / (n - 1) + constant
    return float(value), leave_one_out


def compute_standard_error(leave_one_out: Tensor) -> float:
    """Return the jackknife standard error. For two models sampled with the same seeds, pass their difference."""
    return float(((len(leave_one_out) - 1) * leave_one_out.var(correction=0)).sqrt())
