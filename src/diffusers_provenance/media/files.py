"""Finds the media files in a directory, and maps concepts to directory names and back."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from pathlib import Path
from urllib.parse import unquote

from ..core import ProvenanceError, format_items
from .media_types import MEDIA_TYPES, is_video_file

logger = logging.getLogger(__name__)

_SYSTEM_NAME = re.compile(
    r"\._.*|\.[0-9a-f]{16}\.partial.*|thumbs\.db|desktop\.ini|__macosx|@eadir"
    r"|\.(git|hg|svn|dvc|cache|venv|ipynb_checkpoints|thumbnails|trash.*|appledouble|spotlight-v100|fseventsd)",
    re.IGNORECASE,
)
_HIDDEN_NAME = re.compile(r"\.[^.\d\s]")  # not a title such as "...And Justice for All" or ".38 Special"
_MEDIA_SUFFIXES = {suffix for media_type in MEDIA_TYPES.values() for suffix in media_type.suffixes}
_UNSAFE_CHARACTER = re.compile(r'[/\\:*?"<>|]|%(?=[0-9A-Fa-f]{2})|^\.|\.$')


def is_ignored_file(name: str) -> bool:
    """Return whether a name is hidden, or belongs to an operating system or a tool."""
    return bool(_SYSTEM_NAME.fullmatch(name) or _HIDDEN_NAME.match(name))


def _walk_directory(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (resolved := directory.resolve()) in ancestors:
        return
    try:  # names take a tenth of the memory of paths
        names = sorted(filterfalse(_SYSTEM_NAME.fullmatch, os.listdir(directory)), key=os.path.normcase)  # noqa: PTH208
    except OSError:
        yield directory
        return
    for path in map(directory.joinpath, names):
        if not path.is_dir():
            if not is_ignored_file(path.name) or path.suffix.lower() in _MEDIA_SUFFIXES:
                yield path
        elif is_ignored_file(path.name):
            logger.warning(f"A hidden directory, so skipped: {str(path)!r}")
        else:
            yield from _walk_directory(path, ancestors | {resolved})


def list_files(directory: Path) -> list[Path]:
    """List every file below `directory`, sorted, except system files, hidden directories and hidden non-media files.

    Links to directories are followed, except in a cycle. A subdirectory that cannot be listed, a broken link and a
    special file are listed like files, so that each causes an error for that entry only.

    Raises:
        OSError: If `directory` itself cannot be listed.
    """
    directory.iterdir()
    return list(_walk_directory(directory))


def describe_modalities(modalities: Sequence[str]) -> str:
    """Return the noun for the files of `modalities`, in messages."""
    return " or ".join(MEDIA_TYPES[x].plural if x in MEDIA_TYPES else "videos" for x in modalities)


def iter_media_files(
    paths: Sequence[Path], modalities: Sequence[str], fallback_suffixes: tuple[str, ...] = ()
) -> Iterator[Path]:
    """Yield each file in `paths`, and the files of `modalities` below each directory. Skipped files are logged.

    Args:
        paths: Files and directories.
        modalities: Keys of `MEDIA_TYPES`, or `"video"`.
        fallback_suffixes: Select the files of a directory that has no readable file of `modalities`.

    Raises:
        ProvenanceError: If there is no such file.
    """
    filters = [MEDIA_TYPES[x].matches if x in MEDIA_TYPES else is_video_file for x in modalities]
    file_count, skipped_count, first_skipped = 0, 0, None
    for path in paths:
        has_media, fallbacks = False, []
        for file in _walk_directory(path) if path.is_dir() else [path]:
            if file == path or any(matches(file) for matches in filters):
                file_count, has_media = file_count + 1, has_media or file.is_file()
                yield file
            elif file.name.lower().endswith(fallback_suffixes):
                fallbacks.append(file)
            else:
                skipped_count, first_skipped = skipped_count + 1, first_skipped or file
        if has_media and fallbacks:  # these contain the most files, so they are named first
            skipped_count, first_skipped = skipped_count + len(fallbacks), fallbacks[0]
        else:
            file_count += len(fallbacks)
            yield from fallbacks
    plural = describe_modalities(modalities)
    if skipped_count:
        remainder = f" and {skipped_count - 1:,} more" if skipped_count > 1 else ""
        logger.warning(f"Not {plural}, so skipped: {str(first_skipped)!r}{remainder}")
    if not file_count:
        raise ProvenanceError(f"no {plural} in {format_items(paths)}")


def encode_directory_name(concept: str) -> str:
    """Return a name that is a single path component on every system: `AC/DC` becomes `AC%2FDC`."""
    return _UNSAFE_CHARACTER.sub(lambda match: f"%{ord(match.group()):02X}", concept)


def decode_directory_name(name: str) -> str:
    """Invert `encode_directory_name`."""
    return unquote(name)
