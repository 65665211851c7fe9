"""Fine-tuning on watermarked data, shared by ProMark (images) and DualMark (spectrograms)."""

from .config import FinetuningConfig, MethodOptions, ModalityDefaults
from .report import Report
from .run import run_finetuning
