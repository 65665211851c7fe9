"""The options that ProMark and DualMark share, in groups that each stage of a run takes separately."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from ...codecs import Codec
from ...core import ProvenanceError, is_inside
from ...models.backbones import Backbone
from ...pipelines.base import DEFAULT_STEPS, ProvenancePipeline
from ..config import ConceptConfig, option, runtime_option


class ModalityDefaults(NamedTuple):
    """What fine-tuning does differently for a modality.

    Attributes:
        pipeline_class: Loads the base model, and names the modality.
        strengths: The watermark strengths to try, in increasing order.
        latent_examples_per_concept: The default length of a latent model's training.
        paper_loss_weight: The weight of the watermark loss in the paper.
        text_model_weights: The loss weight and the input attenuation of a text-conditioned model.
        loss_weight_flag: The flag that sets the loss weight.
        capacity_error: The message for data that cannot carry a watermark. See `choose_strength` for its fields.
        create_paper_codec: Maps an autoencoder's stride to the codec of a new registry under `--recipe paper`.
        report_modules: The modules of the `train` extra that the report needs.
    """

    pipeline_class: type[ProvenancePipeline]
    strengths: tuple[float, ...]
    latent_examples_per_concept: int
    paper_loss_weight: float
    text_model_weights: tuple[float, float]
    loss_weight_flag: str
    capacity_error: str
    create_paper_codec: Callable[[int], Codec | None] = lambda stride: None
    report_modules: tuple[str, ...] = ()


class MethodOptions(NamedTuple):
    """The options whose flags differ between ProMark and DualMark."""

    column: str | None
    resolution: int | None
    random_flip: bool
    loss_weight: float | None
    sample_count: int
    quality_model: str
    aspect_ratio_buckets: bool | None = False


@dataclass(kw_only=True)
class BaseModelOptions:
    """Which model is fine-tuned, and which of its parameters."""

    pretrained_model_name_or_path: str = runtime_option(MISSING, "a directory, a Hub id or a .safetensors file")
    single_file_config: str | None = runtime_option(
        None, "for a single-file base model: the directory or Hub id with its configs and other components"
    )
    revision: str | None = option(None, "revision of the base model")
    variant: str | None = option(None, "variant of the base model's weight files, such as fp16")
    cache_dir: str | None = runtime_option(None, "cache directory for downloads")
    prediction_type: Literal["epsilon", "v_prediction"] | None = option(None, "target (default: the base model's)")
    head_learning_rate: float | None = option(None, "of the last block (default: scaled to its weights)", minimum=0)
    freeze_trunk: bool = option(False, "train the last block only: twice as fast, but no new subjects are learned")
    use_lora: bool = option(False, "train LoRA adapters: a file if the stock pipeline loads one, otherwise merged")
    rank: int = option(32, "LoRA rank", minimum=1)
    lora_alpha: float | None = option(None, "LoRA scaling numerator (default: the rank)", minimum=0)
    gradient_checkpointing: bool = runtime_option(False, "recompute activations to save memory")


@dataclass(kw_only=True)
class ConditioningOptions:
    """How the model receives a sample's concepts."""

    caption_column: str | None = option(None, "default: text, caption or prompt; or a .txt or .caption sidecar file")
    caption_template: str | None = option(None, "caption with {concept} and {text} (default: depends on the model)")
    conditioning: Literal["class", "none"] | None = option(
        None, "whether a label or the caption names the concept (default: class, if there are several concepts)"
    )


@dataclass(kw_only=True)
class FinetuningConfig(ConditioningOptions, BaseModelOptions, ConceptConfig, ABC):
    """The options of a fine-tuning run. A subclass adds those of its modality."""

    defaults: ClassVar[ModalityDefaults]

    train_data_dir: str | None = runtime_option(None, "a directory per concept, metadata.csv/jsonl, or parquet")
    dataset_name: str | None = runtime_option(None, "a `datasets` id, or anything that --train_data_dir takes")
    dataset_config_name: str | None = option(None, "the data set's configuration")
    concept_column: str | None = option(None, "one or more, as in artist,subject (default: concept, label or artist)")
    concepts: str | None = option(None, "train on these concepts only, separated by commas")
    center_crop: bool = option(False, "crop at the centre, not at a random offset")
    recipe: Literal["default", "paper"] = option("default", "paper: embed before the autoencoder, decode at each step")
    latent_cache_dir: str | None = runtime_option(None, "cache of latents and prompts to keep (default: temporary)")
    cache_prompt_embeddings: bool = runtime_option(True, "encode each caption once, and release the text encoders")
    mark_strength: float | None = option(None, "1 is a file's watermark (default: the weakest decodable)", minimum=0.01)
    withheld: float | None = option(None, "fraction of the watermark removed from the input", minimum=0, maximum=1)
    unmarked: bool = option(False, "train the control: the same run without watermarks or L_BCE")
    num_inference_steps: int = runtime_option(DEFAULT_STEPS, "denoising steps of the report's samples", minimum=1)
    guidance_scale: float | None = runtime_option(
        None, "of the report, and saved with class labels (default: the pipeline's, or 5)"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.train_data_dir) == bool(self.dataset_name):
            raise ProvenanceError("pass either --train_data_dir or --dataset_name")
        if self.train_data_dir and not Path(self.train_data_dir).exists():
            raise ProvenanceError(f"--train_data_dir {self.train_data_dir} does not exist")
        if is_inside(self.latents_dir, self.output_dir):
            raise ProvenanceError("--latent_cache_dir contains the training data, and --output_dir gets published")
        self.check_directories(self.train_data_dir, self.pretrained_model_name_or_path, self.latents_dir)

    def check_backbone(self, backbone: Backbone) -> None:
        """Raise `ProvenanceError` if an option does not apply to the base model."""

    @property
    @abstractmethod
    def method_options(self) -> MethodOptions:
        """The subclass's options, under their shared names."""

    @property
    def latents_dir(self) -> Path:
        """The directory of the cached latents and prompt embeddings."""
        return Path(self.latent_cache_dir or f"{Path(self.output_dir).resolve()}-latents")
