"""Loads the base model, selects its trainable parameters, and saves the result."""

import copy
import gc
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import convert_to_fp32
from diffusers import DDIMScheduler, DDPMScheduler
from peft import LoraConfig, LoraModel, set_peft_model_state_dict
from safetensors.torch import load_file
from torch import nn

from ...core import ProvenanceError
from ...core.model_files import KOHYA_LORA_FILE, LORA_FILE
from ...models.autoencoders import find_latent_space
from ...models.backbones import Backbone
from ...models.backbones.base import TEXT_ENCODER_NAMES
from ...pipelines.base import ProvenancePipeline
from ...pipelines.families import FAMILIES, get_family_class
from ...pipelines.loading import ModelRepository
from ...pipelines.single_file import open_repository
from ...pipelines.watermark_metadata import BaseModelReference
from ..optimization import LARGE_PARAMETER_COUNT
from .config import BaseModelOptions, ModalityDefaults

_SMALL_MODEL_RATE, _LARGE_MODEL_RATE = 1e-4, 1e-5
# A small model's trunk has to learn new position features for the tile.
_SMALL_TILE_RATE, _SMALL_TILE_LORA_RATE = 6e-4, 2e-3
_MAX_HEAD_RATE_FACTOR = 30
# An adapter is a product of two small matrices, so a step changes the weights far less, whatever their magnitude.
_LORA_RATE_FACTOR, _LORA_HEAD_RATE = 10, 5e-3
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def load_base_pipeline(
    options: BaseModelOptions, defaults: ModalityDefaults, precision: str = "no"
) -> ProvenancePipeline:
    """Load the base model. With `use_lora`, a LoRA stays unfused, so that the result is again one file.

    The text encoders, and a denoiser that is not saved, are loaded directly in the run's `precision`. The autoencoder
    stays in float32: it is small, its statistics normalise the latents, and SDXL's overflows in float16.
    """
    repository, (base, _) = _open_base_model(options), _open_frozen_weights(options)
    dtypes = dict.fromkeys(_select_text_encoders(base.component_names), _choose_text_dtype(base, precision))
    if options.use_lora and hasattr(get_family_class(base.family_name), "save_lora_weights"):
        dtypes[FAMILIES[base.family_name].denoiser_name] = _DTYPES.get(precision, torch.float32)
    kwargs: dict[str, Any] = {"dtype": dtypes, "fuse": not options.use_lora}
    kwargs |= {"variant": options.variant} if options.variant else {}
    with warnings.catch_warnings(action="ignore"):  # a model whose watermarks were not learned is a valid base
        pipeline = defaults.pipeline_class.from_repository(repository, **kwargs)
    if get_lora_parameters(pipeline.denoiser):
        _reload_adapter(pipeline, repository.directory / LORA_FILE)
    if options.prediction_type and pipeline.scheduler.config.get("prediction_type") in (None, "flow_prediction"):
        raise ProvenanceError("--prediction_type does not apply to a flow-matching model")
    # Below its full step count, DDPM's sampler leaves noise that masks a watermark. DDIM has the same noise schedule.
    scheduler_class = DDIMScheduler if isinstance(pipeline.scheduler, DDPMScheduler) else type(pipeline.scheduler)
    changes = {"prediction_type": options.prediction_type} if options.prediction_type else {}
    pipeline.scheduler = scheduler_class.from_config(pipeline.scheduler.config, **changes)
    if pipeline.vae is not None:
        pipeline.vae.requires_grad_(False).to(memory_format=find_latent_space(pipeline.vae).memory_format)
    return pipeline


def _open_base_model(options: BaseModelOptions, **hub_options: Any) -> ModelRepository:
    name = options.pretrained_model_name_or_path
    kwargs = {
        "revision": options.revision,
        "cache_dir": options.cache_dir,
        "config": options.single_file_config,
    }
    repository = open_repository(name, kwargs := kwargs | hub_options)
    if kwargs.get("config"):
        raise ProvenanceError(f"--single_file_config applies to a single-file checkpoint only, and {name} is none")
    return repository


def _open_frozen_weights(options: BaseModelOptions, **hub_options: Any) -> tuple[ModelRepository, str | None]:
    """Return the repository and the variant of the base model or, if that is a LoRA, of the model that it adapts."""
    repository, variant = _open_base_model(options, **hub_options), options.variant
    while base := repository.marks and repository.marks.base:
        kwargs = repository.hub_options | {"revision": base.revision, "config": base.config}
        repository, variant = open_repository(base.name, kwargs), variant or base.variant
    return repository, variant


def _reload_adapter(pipeline: ProvenancePipeline, path: Path) -> None:
    """Read the LoRA again in float32, since `load_lora_weights` rounds it to the dtype of the frozen weights."""
    for parameter in get_lora_parameters(pipeline.denoiser).values():
        parameter.data = parameter.data.float()
    tensors = {name.removeprefix(f"{pipeline.denoiser_name}."): tensor for name, tensor in load_file(path).items()}
    set_peft_model_state_dict(pipeline.denoiser, tensors, next(iter(pipeline.denoiser.peft_config)))


def _select_text_encoders(component_names: Iterable[str]) -> list[str]:
    return [name for name in component_names if name in TEXT_ENCODER_NAMES]


def _choose_text_dtype(repository: ModelRepository, precision: str) -> torch.dtype:
    """Only CLIP is safe in float16. The activations of T5 and of language models overflow in it."""
    class_names = [repository.index[name][1] for name in _select_text_encoders(repository.component_names)]
    is_clip = all(name.startswith("CLIP") for name in class_names)
    return torch.bfloat16 if precision == "fp16" and not is_clip else _DTYPES.get(precision, torch.float32)


def _load_text_encoders(options: BaseModelOptions, names: list[str], precision: str) -> dict[str, nn.Module]:
    """Load those of `names` that the base model has, from the files that `load_base_pipeline` downloaded."""
    if not names:
        return {}
    repository, variant = _open_frozen_weights(options, local_files_only=True)
    dtype = _choose_text_dtype(repository, precision)
    return {name: repository.load_model(name, dtype, variant) for name in names if name in repository.component_names}


def release_text_encoders(pipeline: ProvenancePipeline) -> None:
    """Set the pipeline's text encoders to `None`, and free their memory. `restore_text_encoders` undoes this."""
    for name in _select_text_encoders(pipeline.components):
        setattr(pipeline, name, None)
    gc.collect()
    torch.accelerator.empty_cache()


def restore_text_encoders(
    pipeline: ProvenancePipeline, options: BaseModelOptions, precision: str, device: torch.device | None = None
) -> None:
    """Load the released text encoders in the run's `precision`, onto `device` (default: the denoiser's)."""
    names = [name for name in _select_text_encoders(pipeline.components) if getattr(pipeline, name) is None]
    for name, model in _load_text_encoders(options, names, precision).items():
        pipeline.register_modules(**{name: model.to(device or pipeline.denoiser.device)})


def get_adapter_base(options: BaseModelOptions, backbone: Backbone) -> BaseModelReference | None:
    """Return the model that the result adapts, or `None` unless the result is saved as an adapter file."""
    if not (options.use_lora and backbone.saves_lora_file):
        return None
    metadata, size = backbone.pipeline.marks, backbone.pipeline.get_sample_size()
    if metadata and metadata.base:
        return metadata.base.replace(sample_size=size)
    return BaseModelReference(
        name=_resolve_local_name(options.pretrained_model_name_or_path),
        revision=options.revision,
        variant=options.variant,
        sample_size=size,
        config=options.single_file_config and _resolve_local_name(options.single_file_config),
    )


def _resolve_local_name(name: str) -> str:
    """Make a local path absolute. A link to a file is kept, since its target in the Hub's cache has no suffix."""
    path = Path(name)
    return str(path.resolve() if path.is_dir() else path.absolute() if path.is_file() else name)


def create_teacher(denoiser: nn.Module, precision: str, *, use_lora: bool = False) -> nn.Module:
    """Return a frozen copy of `denoiser`, in the run's `precision`.

    With `use_lora`, only an existing adapter is copied. The other weights never change, so they are shared as they are.
    """
    if not use_lora:
        teacher = nn.Module.to(copy.deepcopy(denoiser), _DTYPES.get(precision, torch.float32))
    else:
        adapter = get_lora_parameters(denoiser)
        shared = {id(weight): weight for name, weight in denoiser.named_parameters() if name not in adapter}
        teacher = copy.deepcopy(denoiser, memo=shared)
    return teacher.requires_grad_(False).eval()


@contextmanager
def use_sampling_precision(denoiser: nn.Module, accelerator: Accelerator) -> Iterator[None]:
    """Autocast to the run's precision. Float16 covers the denoiser only: SDXL's autoencoder overflows in it."""
    if accelerator.mixed_precision != "fp16":
        with accelerator.autocast():
            yield
        return
    forward = denoiser.forward

    def run_in_float16(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = convert_to_fp32((args, kwargs))  # autocast rejects the bfloat16 outputs of a text encoder
        with torch.autocast(accelerator.device.type, torch.float16):
            return convert_to_fp32(forward(*args, **kwargs))

    denoiser.forward = run_in_float16
    try:
        yield
    finally:
        denoiser.forward = forward


def add_adapter(backbone: Backbone, rank: int, alpha: float, *, uses_tile: bool = False) -> LoraModel | None:
    """Add a LoRA to the denoiser in place. Attention layers alone learn a tile slowly, so that adapts whole blocks.

    Returns:
        PEFT's wrapper, whose `merge_and_unload` must run before the model is saved, or `None` if the family saves
        the adapter as a file.
    """
    targets = [*backbone.lora_target_modules, *(backbone.block_modules if uses_tile else ())]
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets)
    if not backbone.saves_lora_file:
        return LoraModel(backbone.denoiser, config, "default")
    backbone.denoiser.add_adapter(config)
    return None


def get_lora_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the adapters' parameters, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if ".lora_" in name}


def _choose_learning_rates(
    options: BaseModelOptions, backbone: Backbone, rate: float | None, uses_tile: bool
) -> tuple[float, float]:
    """Return the rates of the trunk and of the head."""
    is_large = backbone.denoiser.num_parameters() >= LARGE_PARAMETER_COUNT
    if rate is None:
        rate = (_LORA_RATE_FACTOR if options.use_lora else 1) * (_LARGE_MODEL_RATE if is_large else _SMALL_MODEL_RATE)
        if uses_tile and not is_large:
            rate = _SMALL_TILE_LORA_RATE if options.use_lora else _SMALL_TILE_RATE
    if options.head_learning_rate is not None:
        return rate, options.head_learning_rate
    if is_large:
        return rate, min(max(backbone.compute_head_learning_rate(), rate), _MAX_HEAD_RATE_FACTOR * rate)
    return rate, max(_LORA_HEAD_RATE if options.use_lora else backbone.compute_head_learning_rate(), rate)


def prepare_denoiser(
    options: BaseModelOptions,
    backbone: Backbone,
    learning_rate: float | None,
    precision: str,
    *,
    uses_tile: bool = False,
) -> tuple[dict[str, float], LoraModel | None]:
    """Prepare the denoiser for training in place.

    Returns:
        The learning rate of each trainable parameter, and the LoRA to merge after training, if any.
    """
    denoiser, lora_to_merge = backbone.denoiser, None
    trunk_rate, head_rate = _choose_learning_rates(options, backbone, learning_rate, uses_tile)
    if options.use_lora and not get_lora_parameters(denoiser):
        lora_to_merge = add_adapter(backbone, options.rank, options.lora_alpha or options.rank, uses_tile=uses_tile)
    trainable = get_lora_parameters(denoiser) if options.use_lora else dict(denoiser.named_parameters())
    # A new adapter has the dtype of the frozen weights. Those are already in `precision`, unless they will be saved.
    frozen_dtype = _DTYPES.get(precision) if backbone.saves_lora_file else None
    for name, parameter in denoiser.named_parameters():
        parameter.data = parameter.data.to(torch.float32 if name in trainable else frozen_dtype)
    if options.gradient_checkpointing:
        denoiser.enable_gradient_checkpointing()
    denoiser.to(memory_format=torch.channels_last)
    trainable = {name: weight for name, weight in trainable.items() if not name.startswith(backbone.unused_prefixes)}
    rates = {} if options.freeze_trunk else dict.fromkeys(trainable, trunk_rate)
    return rates | {name: head_rate for name in trainable if name.startswith(backbone.head_prefixes)}, lora_to_merge


def save_pipeline(pipeline: ProvenancePipeline, directory: Path, options: BaseModelOptions) -> None:
    """Save the adapter if `pipeline.marks` names a base model, and otherwise the full pipeline in float32.

    Text encoders that were released or loaded in half precision are read from the base model again.
    """
    if pipeline.marks and pipeline.marks.base:
        pipeline.save_adapter(directory)
        return
    for model in filter(None, (pipeline.denoiser, pipeline.vae)):  # safetensors stores contiguous tensors only
        model.to(memory_format=torch.contiguous_format)
    encoders = {name: getattr(pipeline, name) for name in _select_text_encoders(pipeline.components)}
    names = [name for name, model in encoders.items() if model is None or model.dtype != torch.float32]
    pipeline.register_modules(**_load_text_encoders(options, names, "no"))
    try:
        pipeline.save_pretrained(directory)
    finally:
        pipeline.register_modules(**encoders)
    for stale_name in (LORA_FILE, KOHYA_LORA_FILE):  # a stock loader must not find an overwritten run's adapter
        (directory / stale_name).unlink(missing_ok=True)
