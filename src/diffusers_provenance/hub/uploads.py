"""Commits explicitly named files to one repository, so that no other file of a directory can reach the Hub."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..core import ProvenanceError
from .http_errors import describe_hub_error, is_access_error

Files = dict[str, Path | bytes]  # by path in the repository


class UploadFailed(OSError):
    """The Hub refused an upload or was unreachable. Publishing again is safe."""


class RemoteRepository(NamedTuple):
    """The state of a repository before the commit. `read_file` returns `b""` for a file that is absent."""

    repo_id: str
    private: bool | None  # `None` in a dry run in which the account's default applies
    file_names: frozenset[str] = frozenset()
    read_file: Callable[[str], bytes] = lambda _: b""


class Publication(NamedTuple):
    """The URL and visibility of a repository, as the Hub reports them."""

    url: str
    private: bool


def check_repo_id(repo_id: str) -> None:
    """Raise `ProvenanceError` if the Hub would reject `repo_id`."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise ProvenanceError(str(error)) from None


@dataclass(frozen=True)
class Upload:
    """A planned commit.

    Attributes:
        repo_id: The target repository.
        files: The files that do not depend on the repository's state.
        build_files: Returns the files that do, which take priority. It raises `ProvenanceError` to refuse a repository.
        private: `None` sends no visibility, so the default of the account or organisation applies.
        list_managed_files: Returns the remote files that are deleted unless the commit includes them.
        repo_type: `model` or `space`.
        secrets: The secrets to set on a Space.
        warnings: Messages to log before the commit.
    """

    repo_id: str
    files: Files
    build_files: Callable[[RemoteRepository], Mapping[str, bytes]]
    private: bool | None
    list_managed_files: Callable[[RemoteRepository], Iterable[str]] = lambda _: ()
    repo_type: str = "model"
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_repo_id(self.repo_id)

    def preview_files(self) -> Files:
        """Return the files that a new repository would get, without contacting the Hub."""
        return {**self.files, **self.build_files(RemoteRepository(self.repo_id, self.private))}

    def get_file_sizes(self) -> dict[str, int]:
        """Return the size in bytes of each of `preview_files`."""
        files = self.preview_files()
        return {name: len(data) if isinstance(data, bytes) else data.stat().st_size for name, data in files.items()}

    def commit_files(
        self, token: str | None = None, commit_message: str | None = None, create_pr: bool = False
    ) -> Publication:
        """Create the repository if it is absent, and commit the files.

        Raises:
            ProvenanceError: If `build_files` refuses the repository, or it is public although `private` is set.
            UploadFailed: If a request fails.
        """
        try:
            with tempfile.TemporaryDirectory() as cache_directory:
                return self._commit(HfApi(token=token), cache_directory, commit_message, create_pr)
        except ProvenanceError:
            raise
        except Exception as error:  # the client, its HTTP library and its storage library have no common base class
            advice = "" if is_access_error(error) else ", and it is safe to try again"
            reason = describe_hub_error(error, self.repo_id)
            raise UploadFailed(f"{self.repo_id} was not published{advice}: {reason}") from error

    def _commit(self, api: Any, cache_directory: str, message: str | None, create_pr: bool) -> Publication:
        options, sdk = {"repo_type": self.repo_type}, "docker" if self.repo_type == "space" else None
        url = api.create_repo(self.repo_id, private=self.private, exist_ok=True, space_sdk=sdk, **options)
        repo_id = self.repo_id if "/" in self.repo_id else url.repo_id
        info = api.repo_info(repo_id, **options)
        if self.private and not info.private:  # `create_repo` ignores `private` for an existing repository
            raise ProvenanceError(f"{repo_id} exists and is public, so nothing was uploaded; make it private first")
        file_names = frozenset(file.rfilename for file in info.siblings or ())

        @cache
        def read_file(name: str) -> bytes:
            location = {"revision": info.sha, "cache_dir": cache_directory, **options}
            return Path(api.hf_hub_download(repo_id, name, **location)).read_bytes() if name in file_names else b""

        remote = RemoteRepository(repo_id, bool(info.private), file_names, read_file)
        files = {**self.files, **self.build_files(remote)}
        for name, value in self.secrets.items():
            api.add_space_secret(repo_id, name, value)
        additions = [CommitOperationAdd(name, data) for name, data in files.items()]
        deletions = [CommitOperationDelete(name) for name in sorted(self.list_managed_files(remote) - files.keys())]
        options |= {"commit_message": message or "Publish with diffusers-provenance", "parent_commit": info.sha}
        api.create_commit(repo_id, [*additions, *deletions], create_pr=create_pr, **options)
        return Publication(str(url), bool(info.private))
