"""Loads and saves a model that is stored as a LoRA and a reference to its base model."""

import json
import warnings
from pathlib import Path
from typing import Any, ClassVar, Self, override

import torch
from diffusers import UNet2DConditionModel
from diffusers.utils.torch_utils import unwrap_module
from safetensors.torch import save_file
lazy from peft import get_peft_model_state_dict
lazy from peft.tuners.lora import LoraLayer

from ..core import PathLike, ProvenanceError, stage_files
from ..core.model_files import INDEX_FILE, KOHYA_LORA_FILE, LORA_FILE, MARKS_FILE
from .base import ProvenancePipeline, check_no_secret_key, format_instruction
from .loading import ModelRepository
from .single_file import is_single_file


class AdapterPipeline(ProvenancePipeline):
    """A pipeline whose watermarks may be in a LoRA file. The family's stock class provides the LoRA methods."""

    _public_class_name: ClassVar[str]

    @classmethod
    @override
    def _load_components(cls, repository: ModelRepository, **options: Any) -> Self:
        should_fuse = options.pop("fuse", True)
        if not (base := repository.marks and repository.marks.base):
            return super()._load_components(repository, **options)
        if not (repository.directory / LORA_FILE).is_file():
            raise ProvenanceError(f"{repository.name} has no {LORA_FILE}")
        base_model = options.pop("base_model", None)
        source = {"revision": None} if base_model else base.model_dump(include={"revision", "variant"})
        source |= {"config": base.config} if is_single_file(base_model or base.name) else {}
        options = repository.hub_options | source | {"scheduler": repository.load_component("scheduler")} | options
        with warnings.catch_warnings(action="ignore"):  # the base model's watermark status does not apply to the LoRA
            pipeline = cls.from_pretrained(base_model or base.name, **options)
        pipeline.load_lora_weights(repository.directory, weight_name=LORA_FILE, use_safetensors=True)
        if should_fuse:
            pipeline.fuse_lora(safe_fusing=True)
            pipeline.unload_lora_weights()
        pipeline.set_sample_size(base.sample_size)
        return pipeline

    def save_adapter(self, directory: PathLike) -> None:
        """Save the denoiser's LoRA, with the codebook and the base model's name. A UNet's is also in kohya's format.

        Args:
            directory: The output directory, which must not contain a registry.

        Raises:
            ProvenanceError: If the model is not an unfused LoRA, or `directory` contains a secret key.

        Example:
            ```python
            WatermarkedLDMPipeline.from_pretrained("studio-lora", fuse=False).save_adapter("studio-lora-copy")
            ```
        """
        denoiser, directory = unwrap_module(self.denoiser), Path(directory)
        if not (self.marks and self.marks.base and len(getattr(denoiser, "peft_config", ())) == 1):
            raise ProvenanceError("save_adapter needs a model with exactly one adapter: load a LoRA with fuse=False")
        ((adapter_name, config),) = denoiser.peft_config.items()
        tensors = get_peft_model_state_dict(denoiser, adapter_name=adapter_name)
        layers, prefix = {name: tensor.contiguous() for name, tensor in tensors.items()}, f"{self.denoiser_name}_lora"
        lora_arguments = {f"{prefix}_layers": layers, f"{prefix}_adapter_metadata": config.to_dict()}
        check_no_secret_key(directory)
        with stage_files(directory, last=MARKS_FILE) as staging_directory:
            self.save_lora_weights(staging_directory, **lora_arguments)
            if isinstance(denoiser, UNet2DConditionModel):
                _save_kohya_lora(denoiser, adapter_name, staging_directory / KOHYA_LORA_FILE)
            else:
                (directory / KOHYA_LORA_FILE).unlink(missing_ok=True)  # it would belong to another model
            self.scheduler.save_pretrained(staging_directory / "scheduler")
            instruction = format_instruction(self._public_class_name, self._public_class_name)
            (staging_directory / INDEX_FILE).write_text(json.dumps({"_class_name": instruction}))
            self._save_metadata(staging_directory)
            self.marks.save(staging_directory)

    def get_sample_size(self) -> int | tuple[int, int]:
        """Return the default output size in the units of `set_sample_size`, which a LoRA stores."""
        raise NotImplementedError


def _save_kohya_lora(unet: torch.nn.Module, adapter_name: str, path: Path) -> None:
    """ComfyUI and AUTOMATIC1111 map Diffusers' module names to their own, for Stable Diffusion 1.x, 2.x and SDXL.

    Diffusers' `convert_state_dict_to_kohya` is not used: it stores the rank as `alpha`, whatever `lora_alpha` is.
    """
    tensors = {}
    for module_name, layer in unet.named_modules():
        if isinstance(layer, LoraLayer) and adapter_name in layer.lora_A:
            prefix = f"lora_unet_{module_name.replace('.', '_')}"
            tensors[f"{prefix}.lora_down.weight"] = layer.lora_A[adapter_name].weight.contiguous()
            tensors[f"{prefix}.lora_up.weight"] = layer.lora_B[adapter_name].weight.contiguous()
            tensors[f"{prefix}.alpha"] = torch.tensor(float(layer.lora_alpha[adapter_name]))
    # No metadata: AUTOMATIC1111 classifies a file with unknown metadata as SD 1.x, and hides it for SDXL.
    save_file(tensors, path)
