"""The options that the training scripts share, named as in Diffusers' examples.

Checkpoints store the field names, so renaming a field prevents earlier runs from resuming.
"""

from dataclasses import MISSING, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from ..core import ProvenanceError, is_inside

Modality = Literal["image", "audio"]


def option(default: Any, help: str, *, must_match_on_resume: bool = True, **bounds: float) -> Any:
    """Declare a config field and its command-line flag.

    Args:
        default: The default value, or `MISSING` for a required option.
        help: The help text. The default is appended unless the text describes it.
        must_match_on_resume: Whether the option affects the result, and so must equal the checkpoint's value.
        **bounds: `minimum` and `maximum`, both inclusive.
    """
    help += "" if default in (None, MISSING) or "default:" in help else f" (default: {default})"
    return field(default=default, metadata={"help": help, "must_match_on_resume": must_match_on_resume, **bounds})


# An option that may change when a run is resumed.
runtime_option = partial(option, must_match_on_resume=False)


@dataclass(kw_only=True)
class TrainerConfig:
    """The options of the training loop."""

    output_dir: str = runtime_option(MISSING, "directory for the model, its checkpoints and its report")
    overwrite_output_dir: bool = runtime_option(False, "replace a model or a run in --output_dir")
    seed: int = option(0, "seed of the data order and of all noise", minimum=0)
    train_batch_size: int = runtime_option(4, "examples per process and forward pass", minimum=1)
    gradient_accumulation_steps: int = runtime_option(1, "forward passes per optimizer step", minimum=1)
    max_train_steps: int | None = runtime_option(None, "optimizer steps (default: depends on the data)", minimum=1)
    num_train_epochs: int | None = runtime_option(None, "epochs, in place of --max_train_steps", minimum=1)
    learning_rate: float | None = option(None, "peak learning rate (default: depends on the model)", minimum=0)
    lr_scheduler: Literal["linear", "cosine", "constant", "constant_with_warmup"] = option("linear", "rate schedule")
    lr_warmup_steps: int = option(20, "warm-up steps of the learning rate", minimum=0)
    adam_beta1: float = option(0.9, "AdamW's beta1", minimum=0)
    adam_beta2: float = option(0.99, "AdamW's beta2", minimum=0)
    adam_weight_decay: float = option(0.0, "AdamW's weight decay", minimum=0)
    adam_epsilon: float = option(1e-8, "AdamW's epsilon", minimum=0)
    max_grad_norm: float = option(1.0, "maximum gradient norm; 0 disables clipping", minimum=0)
    use_ema: bool | None = option(None, "save a moving average of the weights (default: if under 100M are trained)")
    mixed_precision: Literal["no", "fp16", "bf16"] | None = option(None, "autocast type (default: Accelerate's)")
    dataloader_num_workers: int = runtime_option(0, "worker processes that load the data", minimum=0)
    checkpointing_steps: int = runtime_option(250, "optimizer steps between checkpoints", minimum=1)
    checkpoints_total_limit: int = runtime_option(2, "number of checkpoints to keep", minimum=1)
    resume_from_checkpoint: str | None = runtime_option(None, "a checkpoint directory, or 'latest'")
    report_to: str | None = runtime_option(None, "an Accelerate tracker, such as tensorboard or wandb")
    logging_dir: str = runtime_option("logs", "the tracker's directory, inside --output_dir")
    push_to_hub: bool = runtime_option(False, "publish the result, and its registry in a private repository")
    hub_model_id: str | None = runtime_option(None, "Hub repository id (default: OUTPUT_DIR's name)")
    hub_private: bool = runtime_option(False, "make the result's repository private too")
    hub_concept_details: bool = runtime_option(False, "also publish the concepts' owners, licences and URLs")
    hub_token: str | None = runtime_option(None, "Hub access token (default: the logged-in user's)")

    def __post_init__(self) -> None:
        for item in fields(self):
            if (value := getattr(self, item.name)) is None:
                continue
            if "minimum" in item.metadata and not value >= item.metadata["minimum"]:
                raise ProvenanceError(f"--{item.name} must be at least {item.metadata['minimum']}, got {value}")
            if "maximum" in item.metadata and value > item.metadata["maximum"]:
                raise ProvenanceError(f"--{item.name} must be at most {item.metadata['maximum']}, got {value}")
            for hint in (item.type, *get_args(item.type)):
                if get_origin(hint) is Literal and value not in get_args(hint):
                    raise ProvenanceError(f"--{item.name} must be one of {', '.join(get_args(hint))}, got {value!r}")
        if self.max_train_steps and self.num_train_epochs:
            raise ProvenanceError("pass --max_train_steps or --num_train_epochs, not both")

    def get_recipe(self) -> dict[str, Any]:
        """Return the options that must match when a run is resumed."""
        return {item.name: getattr(self, item.name) for item in fields(self) if item.metadata["must_match_on_resume"]}


@dataclass(kw_only=True)
class DirectoryConfig(TrainerConfig):
    """Adds the option for data that is read from a directory tree."""

    literal_directory_names: bool = option(
        False, "use every directory under its literal name: keep test/, validation/, reg/ and prefixes such as 50_"
    )


@dataclass(kw_only=True)
class ConceptConfig(DirectoryConfig):
    """Adds the options for data that is labelled with concepts, and for the registry of their watermarks."""

    concept: str | None = option(None, "the single concept of all the data, such as the artist of a flat directory")
    registry: str | None = runtime_option(None, "registry to create or extend (default: OUTPUT_DIR-registry)")
    model_id: str | None = runtime_option(None, "model id of a new registry (default: OUTPUT_DIR's name)")

    @property
    def registry_dir(self) -> Path:
        """The registry's directory."""
        return Path(self.registry or f"{Path(self.output_dir).resolve()}-registry")

    def check_directories(self, data_source: str | None, base_model: str, *other_outputs: Path) -> None:
        """Raise `ProvenanceError` if an output overlaps an input, or the registry overlaps `output_dir`."""
        for output in (Path(self.output_dir), self.registry_dir, *other_outputs):
            if data_source and is_inside(output, data_source):
                raise ProvenanceError(f"{output} is inside the training data, where it would be read as a concept")
        if is_inside(self.registry_dir, self.output_dir) or is_inside(self.output_dir, self.registry_dir):
            raise ProvenanceError("--registry is secret and --output_dir gets published: keep each outside the other")
        if Path(base_model).resolve() == Path(self.output_dir).resolve():
            raise ProvenanceError("--output_dir must not be the base model's directory")
