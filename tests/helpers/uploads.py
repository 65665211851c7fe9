"""Concepts and files for the app's tests."""

import av
import numpy as np

MARKUP_NAME = "<img src=x onerror=document.title=1> **bold** ${1+1} {{7}}"
NAMES = [MARKUP_NAME, *(f"artist {index}" for index in range(1, 8))]
CONCEPT_URL = "https://example.org/terms?a=1&b=2"


def write_video(path, frames, tracks=()):
    """Write PIL `frames` at one a second, and a mono audio stream at 16 kHz for each of `tracks`."""
    with av.open(path, "w") as container:
        video = container.add_stream("ffv1", rate=1, width=frames[0].width, height=frames[0].height)
        streams = [container.add_stream("pcm_f32le", rate=16_000, layout="mono") for _ in tracks]
        for frame in [*(av.VideoFrame.from_ndarray(np.asarray(image)) for image in frames), None]:
            container.mux(video.encode(frame))
        for stream, samples in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(samples, "flt", "mono")
            frame.sample_rate, frame.pts = 16_000, 0
            container.mux([*stream.encode(frame), *stream.encode()])
    return path
