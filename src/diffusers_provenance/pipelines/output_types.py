"""The values of `output_type` that give decoded samples."""

import numpy as np
from PIL import Image
from torch import Tensor

from ..core import ProvenanceError

type Images = list[Image.Image] | np.ndarray | Tensor


def check_decoded_output(output_type: object) -> None:
    """Raise `ProvenanceError` for an `output_type`, such as `"latent"`, that would bypass the watermark."""
    if output_type not in (None, "pil", "np", "numpy", "pt", "tensor"):
        raise ProvenanceError(f"output_type {output_type!r} would return unmarked samples: use 'pil', 'np' or 'pt'")
