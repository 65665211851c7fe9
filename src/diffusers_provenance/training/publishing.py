"""`--push_to_hub`, for every training script."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path

from huggingface_hub import get_token

from ..core import CODEBOOK_FILE, ProvenanceError
from ..hub.uploads import UploadFailed, check_repo_id
from ..publishing.repositories import log_warnings, plan_uploads, publish_upload
from .config import TrainerConfig


def publish_result[C: TrainerConfig, R](train: Callable[[C], R | None]) -> Callable[[C], R | None]:
    """Decorate `train` to check the Hub options first and upload afterwards. A run that raises uploads nothing."""

    @wraps(train)
    def train_and_publish(config: C) -> R | None:
        directory = Path(config.output_dir)
        repo_id = config.hub_model_id or directory.resolve().name
        if config.push_to_hub:
            check_repo_id(repo_id)
            if not (config.hub_token or get_token()):
                raise ProvenanceError("--push_to_hub needs a token: run `hf auth login`, or pass --hub_token")
        if (report := train(config)) is None or not config.push_to_hub:
            return report
        registry = getattr(config, "registry_dir", None) if (directory / CODEBOOK_FILE).exists() else None
        private, details = config.hub_private or None, config.hub_concept_details
        try:
            uploads = plan_uploads(directory, repo_id, registry=registry, private=private, concept_details=details)
            log_warnings(uploads)
            for upload in uploads:
                publish_upload(upload, config.hub_token)
        except (UploadFailed, ProvenanceError) as error:
            raise UploadFailed(f"{error}\nThe result is in {directory}; `provenance publish` uploads it.") from error
        return report

    return train_and_publish
