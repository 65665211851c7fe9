"""The XMP packet that declares a file AI-generated, by IPTC's `DigitalSourceType`, and its insertion into files."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO
from xml.sax.saxutils import escape

from .containers import id3, iff, mp4, png

AI_SOURCE_TYPE = "http://cv.iptc.org/newscodes/digitalsourcetype/trainedAlgorithmicMedia"

_EMPTY_PACKET = (
    '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">'
    '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"></rdf:RDF></x:xmpmeta><?xpacket end="w"?>'
).encode()
_END_TAG = b"</rdf:RDF>"
_INSERTERS: dict[str, Callable[[BinaryIO, bytes], object]] = {
    ".png": png.insert_png_xmp,
    ".wav": iff.append_wav_xmp,
    ".mp3": id3.insert_id3_xmp,
    **dict.fromkeys((".mp4", ".m4a"), mp4.append_mp4_xmp),
}


def build_generated_xmp(output_id: str | None = None, existing: bytes | str | None = None) -> bytes:
    """Return a packet with the source type, and with `output_id` as IPTC's `DigImageGUID`.

    Args:
        output_id: The id of the output's record in an output log.
        existing: A packet to extend. One that has a source type already, or that is not RDF, is returned unchanged.
    """
    packet = (existing.encode() if isinstance(existing, str) else existing) or _EMPTY_PACKET
    if re.search(rb":DigitalSourceType\b", packet):
        return packet
    fields = {"DigitalSourceType": AI_SOURCE_TYPE} | ({"DigImageGUID": output_id} if output_id else {})
    description = '<rdf:Description rdf:about="" xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/">'
    description += "".join(f"<Iptc4xmpExt:{name}>{escape(text)}</Iptc4xmpExt:{name}>" for name, text in fields.items())
    return packet.replace(_END_TAG, f"{description}</rdf:Description>".encode() + _END_TAG, 1)


def insert_generated_xmp(path: Path, output_id: str | None = None) -> None:
    """Declare a newly encoded PNG, WAV, MP3 or MP4 file without XMP as AI-generated, in place."""
    with path.open("r+b") as file:
        _INSERTERS[path.suffix.lower()](file, build_generated_xmp(output_id))
