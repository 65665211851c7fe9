"""Model families. To add one, subclass `Backbone` in a new module and list it in `BACKBONE_CLASSES`."""

from diffusers import DiffusionPipeline

from ...core import ProvenanceError
from .ace_step import AceStepBackbone
from .audioldm import AudioLDM2Backbone, AudioLDMBackbone
from .base import Backbone
from .flux import Flux2Backbone, FluxBackbone
from .qwen_image import QwenImageBackbone
from .sana import SanaBackbone
from .stable_audio import StableAudioBackbone
from .stable_diffusion import SDXLBackbone, StableDiffusionBackbone
from .stable_diffusion_3 import StableDiffusion3Backbone
from .unet import UNet2DBackbone

# Keyed by the denoiser's class name and a component that the pipeline must have. The first match is used.
BACKBONE_CLASSES: dict[tuple[str, str], type[Backbone]] = {
    ("AudioLDM2UNet2DConditionModel", "vocoder"): AudioLDM2Backbone,
    ("UNet2DConditionModel", "vocoder"): AudioLDMBackbone,
    ("UNet2DConditionModel", "text_encoder_2"): SDXLBackbone,
    ("UNet2DConditionModel", "text_encoder"): StableDiffusionBackbone,
    ("UNet2DModel", "unet"): UNet2DBackbone,
    ("FluxTransformer2DModel", "vae"): FluxBackbone,
    ("Flux2Transformer2DModel", "vae"): Flux2Backbone,
    ("SD3Transformer2DModel", "vae"): StableDiffusion3Backbone,
    ("QwenImageTransformer2DModel", "vae"): QwenImageBackbone,
    ("SanaTransformer2DModel", "vae"): SanaBackbone,
    ("StableAudioDiTModel", "vae"): StableAudioBackbone,
    ("AceStepTransformer1DModel", "vae"): AceStepBackbone,
}


def create_backbone(pipeline: DiffusionPipeline, *, autocast: bool = False) -> Backbone:
    """Wrap `pipeline` in the backbone of its family. The arguments are those of `Backbone`.

    Raises:
        ProvenanceError: The family is not supported, or the denoiser's channels do not fit the autoencoder.
    """
    denoiser_class_name = type(pipeline.denoiser).__name__
    for (class_name, component), backbone_class in BACKBONE_CLASSES.items():
        if class_name == denoiser_class_name and getattr(pipeline, component, None) is not None:
            return backbone_class(pipeline, autocast=autocast)
    raise ProvenanceError(f"cannot train a {type(pipeline).__name__} whose denoiser is a {denoiser_class_name}")
