"""Builders for frames and for video files that the library does not write itself."""

import av
import numpy as np

from .images import create_photo

FRAME_RATE = 10


def create_frames(seed, count=4, size=(160, 128)):
    """A slow horizontal pan over a photo."""
    photo = create_photo(seed, (size[0] + count, size[1]))
    return [photo.crop((index, 0, index + size[0], size[1])) for index in range(count)]


def save_video(path, frames, *, codec="libx264", rotation=0, samples=None, keyframe_interval=250):
    """Store the frames so that a player, which rotates them `rotation` degrees anticlockwise, shows them as given."""
    arrays = [np.ascontiguousarray(np.rot90(np.asarray(frame), -rotation // 90)) for frame in frames]
    options = {"g": str(keyframe_interval)} | ({"crf": "10"} if codec == "libx264" else {})
    with av.open(path, "w") as container:
        video = container.add_stream(codec, FRAME_RATE, options, width=arrays[0].shape[1], height=len(arrays[0]))
        video.set_display_rotation(rotation)
        if samples is not None:
            audio = container.add_stream("aac", rate=16_000, layout="mono")
            frame = av.AudioFrame.from_ndarray(samples, "flt", "mono")
            frame.sample_rate, frame.pts = 16_000, 0
            container.mux([*audio.encode(frame), *audio.encode(None)])
        for array in arrays:
            container.mux(video.encode(av.VideoFrame.from_ndarray(array, "rgb24")))
        container.mux(video.encode(None))
    return path
