"""One handler for each modality, which marks and attributes its media for a registry."""

from .audio import AudioHandler
from .audio_sources import AudioStreams
from .base import ModalityHandler, OutputAnalysis
from .image import ImageHandler
from .video import VideoHandler

HANDLER_CLASSES: dict[str, type[ModalityHandler]] = {"image": VideoHandler, "audio": AudioHandler}
