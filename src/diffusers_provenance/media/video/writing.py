"""Encodes frames as H.264 in an MP4 file."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path

import torch
import torch.nn.functional as F
lazy import av

from ...core import ProvenanceError
from ..image.reading import ImageLike, load_image


def write_video(
    frames: Iterable[ImageLike],
    path: Path,
    frame_rate: float,
    *,
    crf: int = 18,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write `frames` to `path`, which is incomplete after an error.

    Args:
        frames: Images of one size. An odd side is padded by one pixel, which 4:2:0 chroma subsampling requires.
        path: The MP4 file.
        frame_rate: The number of frames per second.
        crf: x264's constant rate factor. A lower value gives a higher quality.
        metadata: The container's tags.

    Raises:
        ProvenanceError: If there is no frame, the frames differ in size, or `frame_rate` is not positive.
    """
    if not frame_rate > 0:
        raise ProvenanceError(f"frame_rate must be positive, got {frame_rate}")
    rate, size = Fraction(frame_rate).limit_denominator(1001), None
    with av.open(path, "w", format="mp4") as container:
        container.metadata.update(metadata or {})
        stream = container.add_stream("libx264", rate, options={"crf": str(crf)}, pix_fmt="yuv420p")
        for index, source in enumerate(frames):
            frame = _convert_to_video_frame(source)
            if size is None:
                stream.codec_context.width, stream.codec_context.height = size = frame.width, frame.height
            if (frame.width, frame.height) != size:
                raise ProvenanceError(f"frames must have one size, but frame {index} differs from frame 0")
            container.mux(stream.encode(frame))
        if size is None:
            raise ProvenanceError("frames must contain at least one image")
        container.mux(stream.encode(None))


def _convert_to_video_frame(source: ImageLike) -> av.VideoFrame:
    pixels = load_image(source).composited_pixels.expand(-1, 3, -1, -1)
    pixels = F.pad(pixels, (0, pixels.shape[3] % 2, 0, pixels.shape[2] % 2), mode="replicate")
    levels = (255 * pixels[0]).round().to(torch.uint8).permute(1, 2, 0)
    return av.VideoFrame.from_ndarray(levels.contiguous().numpy(), "rgb24")
