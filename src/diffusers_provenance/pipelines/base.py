"""The base class of the pipelines: watermark metadata, validated loading, saving and publishing."""

import inspect
import json
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from diffusers import DiffusionPipeline, ModelMixin

from ..core import Codebook, Label, ModelCardMetadata, PathLike, ProvenanceError, format_items, stage_files
from ..core.codebook import CODEBOOK_FILE, compute_concept_code, format_label, normalize_name
from ..core.model_files import INDEX_FILE, MARKS_FILE, MIRROR_FILE
from ..registry.persistence import SECRET_FILE
from .call_defaults import apply_training_defaults
from .families import FAMILIES, find_family_name, get_family_class, get_public_class
from .legacy import upgrade_component
from .loading import ModelRepository
from .serving.pipeline import propagate_watermarker
from .single_file import open_repository
from .watermark_metadata import STATUS_WARNINGS, WatermarkMetadata
lazy from ..publishing.repositories import plan_model_upload

DEFAULT_STEPS = 20

_UNSAFE_OPTIONS = ("custom_pipeline", "trust_remote_code", "use_onnx", "use_flashpack")
_PACKAGE_PREFIXES = (str(Path(__file__).parent),)  # warnings point at the first caller outside these


def check_no_secret_key(directory: Path) -> None:
    """Raise `ProvenanceError` if `directory`, which is about to receive a model, contains a registry."""
    if path := next(directory.rglob(SECRET_FILE), None):
        raise ProvenanceError(f"{path} is a registry's key, and a model's directory gets published: move it out")


def format_instruction(name: str, public_class_name: str) -> str:
    """Return a class name for `model_index.json` that makes `DiffusionPipeline.from_pretrained` say what to call.

    Diffusers has no registration hook, and quotes an unknown class name in its error: "... has no attribute <name>".
    """
    return f"{name}. Load this model with diffusers_provenance.{public_class_name}.from_pretrained()"


class ProvenancePipeline(DiffusionPipeline):
    """A Diffusers pipeline with public watermark metadata. It contains no secret key.

    Attributes:
        codebook: The model's id and concepts. `None` for a model that was not trained with this package.
        marks: The labels, prompt template and watermark status that training recorded, or `None`.
        card_metadata: The licence, base model and metrics for the model card.
        stock_class: The name of the Diffusers pipeline that takes the same components, if there is one.
        denoiser_name: The name of the component that contains the watermarked weights.
    """

    codebook: Codebook | None = None
    marks: WatermarkMetadata | None = None
    card_metadata = ModelCardMetadata()
    stock_class: ClassVar[str | None] = None
    denoiser_name: ClassVar[str] = "unet"
    modality: ClassVar[Literal["image", "audio"]]
    _model_description: ClassVar[str]  # completes "... is", in the error of a call to another public class

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # The pipelines of UNets read the size from the UNet's config. Most others hard-code it.
        if vars(cls).get("denoiser_name", "unet") != "unet":
            cls.__call__ = apply_training_defaults(cls.__call__)

    def _get_call_defaults(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults of a transformer's call that has `arguments`, where they differ from the stock ones."""
        return {}

    def register_modules(self, **components: Any) -> None:
        """Register components as Diffusers does, after upgrading those of legacy checkpoints."""
        super().register_modules(**{name: upgrade_component(component) for name, component in components.items()})

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: PathLike, **options: Any) -> Self:
        """Load a model with `DiffusionPipeline.from_pretrained`, allowing only safetensors and stock classes.

        Args:
            pretrained_model_name_or_path: A directory, a Hub id, or a single-file checkpoint.
            **options: Diffusers' options, such as `dtype` (one, or a dict by component; float32 by default),
                `variant`, `device_map`, `revision`, `token`, and components that replace the stored ones. A LoRA
                also takes `base_model` and `fuse`, a single file takes `config`, and a mirror model takes `registry`.

        Returns:
            An instance of the subclass for the model's family.

        Raises:
            ProvenanceError: If the model needs another public class, has missing or mismatched tensors, has no
                safetensors weights or names custom code, or if `custom_pipeline` or `trust_remote_code` is set.

        Example:
            ```python
            pipe = WatermarkedLDMPipeline.from_pretrained("acme/studio-v1", dtype=torch.bfloat16)
            ```
        """
        repository = open_repository(pretrained_model_name_or_path, options)
        return cls.from_repository(repository, **options)

    @classmethod
    def from_repository(cls, repository: ModelRepository, **options: Any) -> Self:
        """Load a repository that is already open. `options` are those of `from_pretrained`, without the Hub's."""
        if names := [name for name in _UNSAFE_OPTIONS if options.get(name)]:
            raise ProvenanceError(f"{format_items(names)} must not be set: only stock code and safetensors load")
        cls._check_public_class(repository.name, repository.public_class_name)
        pipeline = cls._load_components(repository, **options)
        pipeline.marks, pipeline.card_metadata = repository.marks, repository.load_card_metadata()
        pipeline.codebook = repository.load_codebook()
        if repository.marks:
            warning = STATUS_WARNINGS.get(repository.marks.status)
            if pipeline.denoiser_name in options and repository.marks.status != "absent":
                warning = f"has its watermarks in the weights that `{pipeline.denoiser_name}=` replaces"
            if warning:
                message = f"{repository.name} {warning}: expect unmarked samples"
                warnings.warn(message, skip_file_prefixes=_PACKAGE_PREFIXES, stacklevel=2)
        return pipeline

    @classmethod
    def _check_public_class(cls, model_name: object, public_class_name: str) -> None:
        if not issubclass(cls, public_class := get_public_class(public_class_name)):
            raise ProvenanceError(f"{model_name} is {public_class._model_description}: use {public_class_name}")

    @classmethod
    def _resolve_class(cls, family_name: str) -> Any:
        """The family's class if `cls` is a public class. A subclass that the caller names is used as it is."""
        return get_family_class(family_name) if cls.__name__ == FAMILIES[family_name].public_class_name else cls

    @classmethod
    def _load_components(cls, repository: ModelRepository, **options: Any) -> Self:
        if options.pop("config", None):
            raise ProvenanceError(f"a config applies to a single-file checkpoint only, and {repository.name} is none")
        pipeline_class = cls._resolve_class(repository.family_name)
        names = [name for name in inspect.signature(pipeline_class).parameters if name not in options]
        # Transformers would use the dtype in its config, often float16, while Diffusers uses float32.
        dtype = options.pop("torch_dtype", None) or options.get("dtype") or torch.float32
        dtypes = dtype if isinstance(dtype, dict) else {"default": dtype}
        options["dtype"] = {name: dtypes.get(name, dtypes.get("default", torch.float32)) for name in names}
        options |= repository.preload_components(names, options["dtype"])
        names = [name for name in names if name not in options]
        stored_names, variant = repository.component_names, options.pop("variant", None)
        classes = {name: repository.get_component_class(name) for name in names if name in stored_names}
        model_names = [name for name in classes if issubclass(classes[name], torch.nn.Module)]
        weights = {name: repository.download_weights(name, variant) for name in model_names}
        unstored_names = {name for name, entry in repository.index.items() if isinstance(entry, list)} - {*stored_names}
        options |= dict.fromkeys(unstored_names.intersection(names))
        options["variant"] = variant if any(stored_variant for stored_variant, _ in weights.values()) else None
        options["use_safetensors"] = True
        with repository.wrap_errors():
            pipeline = super(ProvenancePipeline, pipeline_class).from_pretrained(str(repository.directory), **options)
        for name, files in weights.items():
            repository.check_weights(name, getattr(pipeline, name), *files)
        return pipeline

    @classmethod
    @propagate_watermarker
    def from_pipe(cls, pipeline: DiffusionPipeline, **overrides: Any) -> Self:
        """Share another pipeline's components and watermark metadata. Unlike Diffusers' method, it keeps the dtype.

        Args:
            pipeline: A stock pipeline, or one of this package.
            **overrides: Components or settings to replace, and optionally a `dtype` to cast to in place.

        Returns:
            An instance of the subclass for the model's family. It has no metadata if the denoiser is replaced.

        Raises:
            ProvenanceError: If the family is not supported, or needs another public class.

        Example:
            ```python
            pipe = WatermarkedLDMPipeline.from_pipe(DiffusionPipeline.from_pretrained("acme/base"))
            ```
        """
        dtype = overrides.pop("dtype", overrides.pop("torch_dtype", None))
        family_name = find_family_name(type(pipeline).__name__, [*pipeline.components, *overrides])
        cls._check_public_class(f"this {type(pipeline).__name__}", FAMILIES[family_name].public_class_name)
        pipeline_class, values = cls._resolve_class(family_name), {**pipeline.config, **vars(pipeline)}
        parameters = inspect.signature(pipeline_class).parameters.values()
        arguments = {p.name: values.get(p.name) for p in parameters if p.name in values or p.default is p.empty}
        result = pipeline_class(**arguments | overrides)
        if isinstance(pipeline, ProvenancePipeline) and result.denoiser_name not in overrides:
            result.codebook, result.marks = pipeline.codebook, pipeline.marks
            result.card_metadata = pipeline.card_metadata
        return result.to(dtype=dtype) if dtype else result

    def push_to_hub(
        self,
        repo_id: str,
        commit_message: str | None = None,
        private: bool | None = None,
        token: str | None = None,
        create_pr: bool = False,
        **options: Any,
    ) -> str:
        """Upload the model and its card. A registry is never uploaded, and an unfused LoRA is uploaded as a LoRA.

        Args:
            repo_id: The repository, which is created if it does not exist.
            commit_message: The commit's summary.
            private: The visibility of a new repository. `None` selects the organisation's default.
            token: A token with write access. By default, that of `hf auth login`.
            create_pr: Whether to open a pull request instead of committing to the main branch.
            **options: Options of `save_pretrained`.

        Returns:
            The repository's URL.

        Raises:
            ProvenanceError: If the model cannot be saved, or the repository contains a registry.

        Example:
            ```python
            url = pipe.push_to_hub("acme/studio-v1", private=True)
            ```
        """
        with tempfile.TemporaryDirectory() as directory:
            if self.marks and self.marks.base and getattr(self.denoiser, "peft_config", None):
                self.save_adapter(directory)
            else:
                self.save_pretrained(directory, **options)
            upload = plan_model_upload(Path(directory), repo_id, private=private)
            return upload.commit_files(token, commit_message, create_pr).url

    def save_pretrained(self, save_directory: PathLike, **options: Any) -> None:
        """Save the model and its public metadata as safetensors and JSON, in Diffusers' layout.

        Args:
            save_directory: The output directory, which must not contain a registry.
            **options: Diffusers' options, such as `variant`. `push_to_hub=True` uploads only the files that this
                call writes, and takes `repo_id`, `commit_message`, `private`, `token` and `create_pr`.

        Raises:
            ProvenanceError: If `safe_serialization` is false, a component has an unfused adapter, or
                `save_directory` contains a secret key.

        Example:
            ```python
            pipe.save_pretrained("studio-v1")
            ```
        """
        directory, should_push = Path(save_directory), options.pop("push_to_hub", False)
        if not options.get("safe_serialization", True):
            raise ProvenanceError("safe_serialization must be True: models are saved as safetensors only")
        if any(getattr(component, "peft_config", None) for component in self.components.values()):
            raise ProvenanceError("a model with adapters would not reload: call fuse_lora() and unload_lora_weights()")
        check_no_secret_key(directory)
        with stage_files(directory, last=INDEX_FILE) as staging_directory:
            super().save_pretrained(staging_directory, **options)
            index = json.loads((staging_directory / INDEX_FILE).read_bytes())
            index.pop("_name_or_path", None)  # a local path
            (staging_directory / INDEX_FILE).write_text(json.dumps(self._update_index(index), indent=2) + "\n")
            self._save_metadata(staging_directory)
            file_names = {path.relative_to(staging_directory).as_posix() for path in staging_directory.rglob("*")}
            for name in {MARKS_FILE, MIRROR_FILE, CODEBOOK_FILE} - file_names:  # they would describe another model
                (directory / name).unlink(missing_ok=True)
        if should_push:  # Diffusers would upload every file in the directory
            repo_id = options.get("repo_id", directory.resolve().name)
            upload = plan_model_upload(directory, repo_id, private=options.get("private"), only=file_names)
            upload.commit_files(options.get("token"), options.get("commit_message"), options.get("create_pr", False))

    def _update_index(self, index: dict[str, Any]) -> dict[str, Any]:
        """Return the index with which `DiffusionPipeline.from_pretrained` samples correctly or says what to call."""
        return index | {"_class_name": self.stock_class or index["_class_name"]}

    def _save_metadata(self, directory: Path) -> None:
        self.card_metadata.save(directory)
        if self.codebook:
            self.codebook.without_details().save(directory)
        if self.marks:
            self.marks.model_copy(update={"base": None}).save(directory)

    @property
    def denoiser(self) -> ModelMixin:
        """The component that contains the watermarked weights, such as `unet`. Assign to it to replace it."""
        return getattr(self, self.denoiser_name)

    @denoiser.setter
    def denoiser(self, model: ModelMixin) -> None:
        setattr(self, self.denoiser_name, model)

    def set_sample_size(self, size: int | tuple[int, int]) -> None:
        """Set the default output size, in units of the denoiser's input (latents, for a latent model)."""
        self.denoiser.register_to_config(sample_size=size)

    @property
    def is_text_conditioned(self) -> bool:
        """Whether `prompt` is free text, as opposed to a label."""
        return "text_encoder" in self.components

    @property
    def conditioning_labels(self) -> list[Label]:
        """The labels that the model is conditioned on. Empty if concepts are not part of its conditioning."""
        return list(self.marks.labels) if self.marks and "{concept}" in (self.marks.template or "") else []

    @property
    def labels(self) -> list[str]:
        """The conditioning labels as strings. The concepts of one label are joined by ` + `."""
        return [format_label(label) for label in self.conditioning_labels]

    @property
    def default_label(self) -> Label:
        """The label of a sample that is generated without one, if the model has only one label."""
        return self.marks.labels[0] if self.marks and len(self.marks.labels) == 1 else ()

    def get_prompt_kwargs(self, prompts: list[str]) -> dict[str, Any]:
        """Return the arguments that pass a batch of `prompts` to a call, also to that of the stock pipeline."""
        return {"prompt": prompts}

    def get_concept_kwargs(self, label: Label) -> dict[str, Any]:
        """Return the arguments that a call needs, besides its prompt, for its samples to be attributed to `label`."""
        return {}

    def get_guidance_kwargs(self, guidance_scale: float | None, batch_size: int) -> dict[str, Any]:
        """Return the arguments that set the family's usual kind of guidance, for a call with `batch_size` prompts.

        Args:
            guidance_scale: The scale, or `None` for the pipeline's default.
            batch_size: The number of prompts in the call.
        """
        parameters = inspect.signature(self.__call__).parameters
        # Qwen-Image has no embedded guidance, and applies classifier-free guidance only with a negative prompt.
        if "true_cfg_scale" in parameters and parameters["guidance_scale"].default is None:
            scale = parameters["true_cfg_scale"].default if guidance_scale is None else guidance_scale
            return {"true_cfg_scale": scale} | ({"negative_prompt": [""] * batch_size} if scale > 1 else {})
        return {} if guidance_scale is None else {"guidance_scale": guidance_scale}

    def get_duration_kwargs(self, seconds: float) -> dict[str, float]:
        """Return the arguments that set the length of the generated audio, whose names differ between families.

        Raises:
            ProvenanceError: If the model cannot generate audio of that length.
        """
        raise ProvenanceError(f"this model generates {self.modality} samples, which have no length in seconds")

    def get_label_index(self, name: str) -> int:
        """Return the index in `labels` of a concept, or of several joined by ` + ` in any order and letter case.

        Raises:
            ProvenanceError: If the model has no such label.
        """
        if not (labels := self.labels):
            raise ProvenanceError(f"this model is not conditioned on concepts, so it cannot generate {name!r}")
        if name in labels:
            return labels.index(name)
        codes, label_codes = _compute_codes(name), [_compute_codes(label) for label in labels]
        if codes not in label_codes:
            raise ProvenanceError(f"unknown concept {name!r}; this model's labels are {format_items(labels)}")
        return label_codes.index(codes)


def _compute_codes(label: str) -> set[str]:
    return {compute_concept_code(normalize_name(name)) for name in label.split(" + ")}
