"""`provenance publish`."""

import logging
import os
from argparse import Namespace
from pathlib import Path

from huggingface_hub import HfApi

from ..core import CODEBOOK_FILE, Codebook, ModelCardMetadata, ProvenanceError
from ..core.model_files import is_model_directory
from ..hub.uploads import Upload
from ..publishing.repositories import describe_upload, log_warnings, plan_uploads
from ..publishing.space import plan_space_upload
from ..publishing.space_manifest import TOKEN_SECRET
from ..registry.persistence import SECRET_FILE
from ..reporting.tables import format_table
from .arguments import find_registry

logger = logging.getLogger(__name__)


def _plan_space(arguments: Namespace, registry_upload: Upload | None, token: str | None) -> Upload:
    if registry_upload is None or "/" not in (repo_id := registry_upload.repo_id):
        raise ProvenanceError("a Space needs a registry to read, in a repository named as OWNER/NAME: see --registry")
    needs_token = not (arguments.let_anyone_forge_marks or arguments.dry_run)
    if needs_token and not token and not HfApi().repo_exists(arguments.space, repo_type="space"):
        raise ProvenanceError(f"the Space needs a token that can only read {repo_id}: set ${TOKEN_SECRET}")
    options = {"private": arguments.private or None, "concept_details": arguments.concept_details}
    model_id = Codebook.load(arguments.directory).model_id
    return plan_space_upload(arguments.space, repo_id, model_id, token, needs_token=needs_token, **options)


def _print_preview(upload: Upload) -> None:
    print(describe_upload(upload, upload.private))
    print(format_table(["file", "bytes"], [[name, f"{size:,}"] for name, size in upload.get_file_sizes().items()]))
    readme = upload.preview_files()["README.md"]
    assert isinstance(readme, bytes)
    print(f"README.md of {upload.repo_id}, if the repository is new:\n\n{readme.decode()}")


def _store_licence(directory: Path, licence: str) -> None:
    """Record the licence locally too, so that a model that is trained from `directory` inherits it."""
    try:
        ModelCardMetadata.from_directory(directory, directory).select_licence(licence).save(directory)
    except OSError as error:
        logger.warning(f"warning: --license {licence} was published, but not stored in {directory}: {error.strerror}")


def run_command(arguments: Namespace) -> int:
    """Plan every upload, and then commit or preview each."""
    directory, token = arguments.directory, os.environ.get(TOKEN_SECRET)
    has_codebook = (directory / CODEBOOK_FILE).exists()
    uploads = plan_uploads(
        directory,
        arguments.repo,
        registry=arguments.registry or (find_registry(directory) if has_codebook else None),
        registry_repo=arguments.registry_repo,
        private=arguments.private or None,
        public_registry=arguments.let_anyone_forge_marks,
        include_registry=not arguments.no_registry,
        concept_details=arguments.concept_details,
        licence=arguments.license,
        base_model=arguments.base_model,
    )
    registry_upload = next((upload for upload in uploads if SECRET_FILE in upload.files), None)
    if arguments.space:
        uploads.append(_plan_space(arguments, registry_upload, token))
    log_warnings(uploads)
    for upload in uploads:
        if arguments.dry_run:
            _print_preview(upload)
            continue
        publication = upload.commit_files()
        print(f"Published {describe_upload(upload, publication.private)}: {publication.url}", flush=True)
        if upload is registry_upload and publication.private and arguments.space and not token:
            consequence = f"the Space needs an earlier token that reads {upload.repo_id}"
            logger.warning(f"warning: ${TOKEN_SECRET} is not set, so {consequence}")
    if arguments.license and is_model_directory(directory) and not arguments.dry_run:
        _store_licence(directory, arguments.license)
    if registry_upload is None and has_codebook:
        print("No registry was published; --registry names one.")
    return 0
