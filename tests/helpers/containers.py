"""Builders for audio containers and tags that the library does not write itself."""

import struct

import av


def replace_id3_tag(path, **frames):
    """Replace an MP3's tag with one of version 2.4. All sizes must be under 128, so that they need no encoding."""
    body = b"".join(struct.pack(">4sIH", name.encode(), len(data), 0) + data for name, data in frames.items())
    mp3 = path.read_bytes()
    path.write_bytes(b"ID3\4\0\0" + struct.pack(">I", len(body)) + body + mp3[10 + mp3[9] :])
    return path


def write_container(path, codec, samples, rate, has_video=False):
    """Encode mono `samples` in the container of `path`'s suffix. Without a `codec`, there is no audio stream."""
    with av.open(path, "w") as container:
        video = container.add_stream("mpeg2video", rate=25, width=32, height=32) if has_video else None
        if codec:
            audio = container.add_stream(codec, rate=rate, layout="mono", bit_rate=96_000)
            frame = av.AudioFrame.from_ndarray(samples, "flt", "mono")
            frame.sample_rate, frame.pts = rate, 0
            container.mux([*audio.encode(frame), *audio.encode(None)])
        if video:
            container.mux([*video.encode(av.VideoFrame(32, 32, "yuv420p")), *video.encode(None)])
    return path
