"""Plans the uploads of models, registries and codecs, and refuses repositories that must not receive them."""

import logging
import re
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..codecs import CODEC_FILE, load_learned_codec
from ..core import CODEBOOK_FILE, LICENCE_FILE, Codebook, ModelCardMetadata, ProvenanceError, parse_record, read_record
from ..core.model_files import CARD_FILE, INDEX_FILE, KOHYA_LORA_FILE, MARKS_FILE, is_model_directory
from ..core.updates import keep_published_updates, redact_codebook
from ..hub.uploads import Files, Publication, RemoteRepository, Upload
from ..pipelines.single_file import parse_hub_file
from ..pipelines.watermark_metadata import STATUS_WARNINGS, BaseModelReference, WatermarkMetadata
from ..registry.persistence import load_registry, merge_stored
from ..registry.secret_file import SECRET_FILE, parse_secret, serialize_secret
from .allowlist import list_components, select_model_files
from .cards import README_FILE, build_card, build_model_card

logger = logging.getLogger(__name__)

_DETAIL_FIELD = re.compile(rb'"(owner|licence|url)":\s*"')


def _load_public_codebook(directory: Path, registry: Path | None, concept_details: bool) -> Codebook:
    """Return the model's codebook with the updates of `registry`, and its details only with `concept_details`."""
    codebook = Codebook.load(directory).without_details()
    if registry is None:
        if concept_details:
            raise ProvenanceError(f"concept details are read from the registry of {directory}: name it with --registry")
        return codebook
    current = Codebook.load(registry)
    if concept_details:
        return codebook.with_updates_from(current)
    is_own_registry = codebook.key_fingerprint in current.key_fingerprints
    return codebook.with_updates_from(current).without_details() if is_own_registry else codebook


def _read_published_codebook(remote: RemoteRepository) -> Codebook | None:
    data = remote.read_file(CODEBOOK_FILE)
    return parse_record(Codebook, data, f"{remote.repo_id}/{CODEBOOK_FILE}") if data else None


def _warn_of_published_details(remote: RemoteRepository) -> None:
    if _DETAIL_FIELD.search(remote.read_file(CODEBOOK_FILE)):
        logger.warning(
            f"warning: this commit omits the concepts' owners, licences and URLs, but earlier commits of "
            f"{remote.repo_id} still contain them; HfApi().super_squash_history({remote.repo_id!r}) removes those"
        )


def _resolve_licence(local: ModelCardMetadata, remote: RemoteRepository, licence_id: str | None) -> ModelCardMetadata:
    """Apply, in order of priority: `licence_id`, the licence that the owner chose for `remote`, and that of `local`."""
    published = parse_record(ModelCardMetadata, remote.read_file(CARD_FILE) or b"{}", f"{remote.repo_id}/{CARD_FILE}")
    published = published.apply_readme(remote.read_file(README_FILE))
    if published.licence_is_explicit or not local.licence:
        local = local.replace(**published.model_dump(include={"licence", "licence_is_explicit", "licence_text"}))
    resolved = local.select_licence(licence_id) if licence_id else local
    if (link := resolved.external_link) and link.removeprefix("./") not in remote.file_names:  # a broken link
        return resolved.replace(licence={k: v for k, v in resolved.licence.items() if k != "license_link"})
    return resolved


def _resolve_public_base(base: BaseModelReference, base_model: str | None) -> BaseModelReference:
    """Return a LoRA's base model without local paths. `base_model` replaces it."""
    if base_model:
        base = base.replace(name=base_model, revision=None, config=base.config if parse_hub_file(base_model) else None)
    elif Path(base.name).is_absolute():
        raise ProvenanceError(f"this LoRA adapts the local model {base.name}: name its Hub id with --base-model")
    if base.config and Path(base.config).is_absolute():
        remedy = f"pass a whole repository as --base-model, or set base.config in {MARKS_FILE} to a Hub id"
        raise ProvenanceError(f"this LoRA's base model takes its configs from the directory {base.config}: {remedy}")
    return base


def plan_model_upload(
    directory: Path,
    repo_id: str,
    *,
    private: bool | None = None,
    concept_details: bool = False,
    registry: Path | None = None,
    licence: str | None = None,
    base_model: str | None = None,
    only: Collection[str] | None = None,
) -> Upload:
    """Plan a model's upload. It excludes checkpoints, and the training report, which shows training data.

    Args:
        directory: The saved model or LoRA.
        repo_id: The target repository.
        private: The visibility of a new repository. `None` leaves it to the account's default.
        concept_details: Whether to publish owners, licences and URLs, in addition to the concepts' names and codes.
        registry: The registry directory from which those details, and the concepts' updates, are read.
        licence: A Hub licence id that overrides the stored one.
        base_model: The Hub id of the model, or of the single file, that this model was trained from.
        only: Restricts the upload to these relative paths.
    """
    if not is_model_directory(directory):
        raise ProvenanceError(f"{directory} is not a model directory")
    paths = {path.relative_to(directory).as_posix() for path in [*directory.glob("*"), *directory.glob("*/*")]}
    paths = paths if only is None else paths.intersection(only)
    watermark = read_record(WatermarkMetadata, directory / MARKS_FILE) if MARKS_FILE in paths else None
    index = (directory / INDEX_FILE).read_bytes() if INDEX_FILE in paths else b""
    if not (components := {"scheduler"} if watermark and watermark.base else list_components(index)):
        raise ProvenanceError(f"{directory / INDEX_FILE} is missing or corrupt: it must declare the components")
    files: Files = {name: directory / name for name in select_model_files(paths, components)}
    if link := next((name for name in files if (directory / name).resolve().name == SECRET_FILE), None):
        raise ProvenanceError(f"{directory / link} is a link to a registry's key")
    metadata = ModelCardMetadata.from_directory(directory, directory)
    if base_model:
        base_repo_id = hub_file.repo_id if (hub_file := parse_hub_file(base_model)) else base_model
        metadata = metadata.replace(base_model=base_repo_id).resolve_link(base_repo_id)
    if codebook := _load_public_codebook(directory, registry, concept_details) if CODEBOOK_FILE in files else None:
        files[CODEBOOK_FILE] = codebook.to_bytes()
    warnings = []
    if watermark and watermark.status in STATUS_WARNINGS:
        warnings.append(f"{directory} {STATUS_WARNINGS[watermark.status]}: expect unmarked samples")
    if metadata.external_link and not licence:
        warnings.append(f"license_link {metadata.external_link!r} is not a text file in {directory}: pass --base-model")
    if watermark and watermark.base:
        files[MARKS_FILE] = watermark.replace(base=_resolve_public_base(watermark.base, base_model)).to_bytes()

    def build_files(remote: RemoteRepository) -> dict[str, bytes]:
        if SECRET_FILE in remote.file_names:
            raise ProvenanceError(f"{repo_id} contains a registry; a model needs a separate repository")
        if not concept_details:
            _warn_of_published_details(remote)
        resolved = _resolve_licence(metadata, remote, licence)
        licence_files = {LICENCE_FILE: resolved.licence_text.encode()} if resolved.licence_text else {}
        current = codebook
        if codebook and registry is None and (published := _read_published_codebook(remote)):
            current = keep_published_updates(codebook, published)
        card = build_model_card(remote, directory, watermark, resolved, current, KOHYA_LORA_FILE in files)
        codebook_files = {CODEBOOK_FILE: current.to_bytes()} if current else {}
        return {CARD_FILE: resolved.to_bytes(), **codebook_files, **licence_files, **card}

    def list_managed_files(remote: RemoteRepository) -> list[str]:
        all_components = components | list_components(remote.read_file(INDEX_FILE))
        return [*select_model_files(remote.file_names, all_components), *remote.file_names & {LICENCE_FILE}]

    return Upload(repo_id, files, build_files, private, list_managed_files, warnings=tuple(warnings))


def plan_registry_upload(
    directory: Path, repo_id: str, *, public: bool = False, concept_details: bool = False
) -> Upload:
    """Plan a registry's upload, merging its concepts, updates and keys with those already published.

    Args:
        directory: The saved registry.
        repo_id: The target repository.
        public: Whether to allow a public repository, where anyone can decode, forge and remove the watermarks.
        concept_details: Whether to send the concepts' owners, licences and URLs even if `public` is set.
    """
    state = load_registry(directory)

    def build_files(remote: RemoteRepository) -> dict[str, bytes]:
        if remote.file_names & {INDEX_FILE, MARKS_FILE}:
            raise ProvenanceError(f"{repo_id} contains a model; a registry needs a separate repository")
        published, secret_data = _read_published_codebook(remote), remote.read_file(SECRET_FILE)
        secret = parse_secret(secret_data, f"{repo_id}/{SECRET_FILE}") if secret_data else None
        # A private repository keeps the details that it has, although none are sent with `public`.
        local = redact_codebook(state.codebook, concept_details=concept_details) if public else state.codebook
        if published and not remote.private:
            published = redact_codebook(published, concept_details=concept_details)
            if not concept_details:
                _warn_of_published_details(remote)
        merged = merge_stored(state._replace(codebook=local), published, secret, repo_id)
        card = build_card(remote, "registry.md", {"codebook": merged.codebook, "public": not remote.private})
        merged_secret = {} if merged.keys == state.keys else {SECRET_FILE: serialize_secret(merged.secret)}
        return {CODEBOOK_FILE: merged.codebook.to_bytes(), **merged_secret, **card}

    files: Files = {name: directory / name for name in (SECRET_FILE, *(file.name for file in state.weight_files))}
    return Upload(repo_id, files, build_files, None if public else True)


def plan_codec_upload(directory: Path, repo_id: str, *, private: bool | None = None) -> Upload:
    """Plan the upload of a learned codec, which contains no key."""
    codec = load_learned_codec(directory)
    files: Files = {name: directory / name for name in (CODEC_FILE, *(file.name for file in codec.weight_files))}
    return Upload(repo_id, files, lambda remote: build_card(remote, "codec.md", {"modality": codec.modality}), private)


def plan_uploads(
    directory: Path,
    repo_id: str,
    *,
    registry: Path | None,
    registry_repo: str | None = None,
    private: bool | None = None,
    public_registry: bool = False,
    include_registry: bool = True,
    concept_details: bool = False,
    **card_options: Any,
) -> list[Upload]:
    """Plan the uploads for a registry, a codec, or a model and its registry.

    The registry comes first, so that no model is published whose watermarks cannot be decoded. `registry_repo`
    defaults to `<repo_id>-registry`. `card_options` are the `licence` and `base_model` of `plan_model_upload`.
    """
    plan_registry = partial(plan_registry_upload, public=public_registry, concept_details=concept_details)
    if (directory / SECRET_FILE).exists() and not is_model_directory(directory):
        return [plan_registry(directory, repo_id)]
    if (directory / CODEC_FILE).exists():
        return [plan_codec_upload(directory, repo_id, private=private)]
    model_options = {"private": private, "concept_details": concept_details, **card_options}
    model_upload = plan_model_upload(directory, repo_id, registry=registry, **model_options)
    if registry is None or not include_registry:
        return [model_upload]
    registry_upload = plan_registry(registry, registry_repo or f"{repo_id}-registry")
    if registry_upload.repo_id.casefold() == repo_id.casefold():
        raise ProvenanceError(f"the registry needs a separate repository from the model's, {repo_id}")
    model_key = CODEBOOK_FILE in model_upload.files and Codebook.load(directory).key_fingerprint
    if model_key not in Codebook.load(registry).key_fingerprints:
        raise ProvenanceError(f"{registry} is not the registry of {directory}")
    return [registry_upload, model_upload]


def describe_upload(upload: Upload, private: bool | None) -> str:
    """Name the repository and its visibility `private`, and state whether it receives a secret key."""
    description = f"a {'private' if private else 'public'} {upload.repo_type} repository"
    if private is None:
        description = f"a {upload.repo_type} repository with the default visibility of its account or organisation"
    return f"{upload.repo_id}, {description}{', with the SECRET KEY' * (SECRET_FILE in upload.files)}"


def log_warnings(uploads: Sequence[Upload]) -> None:
    """Log the warnings of all `uploads`. Call it before the first commit."""
    for upload in uploads:
        for warning in upload.warnings:
            logger.warning(f"warning: {warning}")


def publish_upload(upload: Upload, token: str | None = None) -> Publication:
    """Commit `upload`, and log the visibility that the Hub reports."""
    publication = upload.commit_files(token)
    logger.info(f"Published {describe_upload(upload, publication.private)}: {publication.url}")
    return publication
