"""Downloads an audiofolder data set, which `datasets` itself can read only with torchcodec and a system FFmpeg."""

import os
from pathlib import Path
from typing import Any

from tqdm.contrib.concurrent import thread_map
lazy import datasets
lazy from huggingface_hub import HfFileSystem, hf_hub_download

from ...core import ProvenanceError, format_items, require_extra
from ..files import list_files

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
_THREAD_COUNT = 8


def download_audiofolder(repo_id: str, name: str | None, cache_dir: str | None) -> tuple[Path, list[Path]] | None:
    """Download the `train` split of the configuration `name`, as the repository's card or its layout defines them.

    Returns:
        The directory below which subdirectories name classes, and the audio and metadata files. `None` if the data set
        has another format, such as parquet.

    Raises:
        ProvenanceError: If the Hub does not serve the split, or the split mixes an archive with other files.
    """
    require_extra("train", "datasets", "pyarrow")
    try:
        builder = datasets.load_dataset_builder(repo_id, name, cache_dir=cache_dir)
        if builder.name != "audiofolder":
            return None
        if not (urls := builder.config.data_files.get("train")):
            raise ValueError(f"it has no split 'train', only {format_items(list(map(str, builder.config.data_files)))}")
        remote_files: list[Any] = list(map(HfFileSystem().resolve_path, urls))
        names = [file.path_in_repo for file in remote_files]
        if (has_archive := any(x.lower().endswith(_ARCHIVE_SUFFIXES) for x in names)) and len(names) > 1:
            finding = f"an archive must be the split's only file, got {format_items(names, 3)}"
            raise ValueError(f"{finding}. Download and extract them, and pass the directory")

        def download_file(file: Any) -> Path:
            options: dict[str, Any] = {"repo_type": file.repo_type, "revision": file.revision, "cache_dir": cache_dir}
            return Path(hf_hub_download(file.repo_id, file.path_in_repo, **options))

        files = thread_map(download_file, remote_files, max_workers=_THREAD_COUNT, desc="Downloading", disable=None)
        if has_archive:
            manager = datasets.DownloadManager(download_config=datasets.DownloadConfig(cache_dir=cache_dir))
            files = list_files(snapshot := Path(manager.extract(str(files[0]))))
        else:
            snapshot = files[0].parents[names[0].count("/")]
    except Exception as error:  # the exceptions of `datasets` have no common base class
        raise ProvenanceError(f"cannot open the data set {repo_id}: {error.__cause__ or error}") from error
    # The directory of a configuration is not a class, but the one directory that contains every file may be.
    directories = {file.parent for file in files} or {snapshot}
    root = Path(os.path.commonpath(directories))
    return root.parent if len(directories) == 1 and root != snapshot else root, files
