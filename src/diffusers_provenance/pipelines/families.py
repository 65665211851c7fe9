"""The supported model families. A family that Diffusers has a pipeline for needs only an entry in `FAMILIES`.

Importing this module imports neither torch nor Diffusers.
"""

from collections.abc import Collection
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from ..core import ProvenanceError, format_items

if TYPE_CHECKING:
    from .base import ProvenancePipeline

IMAGE, AUDIO, MIRROR = "WatermarkedLDMPipeline", "DualMarkAudioPipeline", "MirrorDiffusionPipeline"


class Family(NamedTuple):
    """Describes how the models of one family are recognised and sampled.

    Attributes:
        public_class_name: The public class whose `from_pretrained` loads the family.
        denoiser_name: The component that contains the watermarked weights.
        identifying_component: Selects the family for a model that has the denoiser and this component, if its
            pipeline class is not in `FAMILIES`, such as an image-to-image pipeline. The first match is used.
        implementation: `module:class` in this package, for a family that does not use Diffusers' sampling loop.
        mixin: `module:class` in this package, a subclass of the public class that is combined with Diffusers' class.

    Example:
        ```python
        FAMILIES["ChromaPipeline"] = Family(IMAGE, "transformer")
        ```
    """

    public_class_name: str
    denoiser_name: str
    identifying_component: str | None = None
    implementation: str | None = None
    mixin: str | None = None


# Keyed by the name of the pipeline class.
FAMILIES = {
    "AudioLDM2Pipeline": Family(AUDIO, "unet", "language_model", mixin="mel_models:MelPipeline"),
    "AudioLDMPipeline": Family(AUDIO, "unet", "vocoder", "audioldm:DualMarkAudioLDMPipeline"),
    "StableAudioPipeline": Family(AUDIO, "transformer", mixin="waveform_models:StableAudioMixin"),
    "AceStepPipeline": Family(AUDIO, "transformer", mixin="waveform_models:AceStepMixin"),
    "StableDiffusionXLPipeline": Family(IMAGE, "unet", "text_encoder_2"),
    "StableDiffusionPipeline": Family(IMAGE, "unet", "text_encoder"),
    "FluxPipeline": Family(IMAGE, "transformer"),
    "Flux2Pipeline": Family(IMAGE, "transformer"),
    "Flux2KleinPipeline": Family(IMAGE, "transformer"),
    "StableDiffusion3Pipeline": Family(IMAGE, "transformer"),
    "QwenImagePipeline": Family(IMAGE, "transformer"),
    "SanaPipeline": Family(IMAGE, "transformer"),
    "WatermarkedUNet2DPipeline": Family(IMAGE, "unet", "unet", "unet2d:WatermarkedUNet2DPipeline"),
    MIRROR: Family(MIRROR, "unet", None, "mirror:MirrorDiffusionPipeline"),
}


def find_family_name(class_name: str, component_names: Collection[str]) -> str:
    """Return the key in `FAMILIES` for a model with this pipeline class and these components.

    Raises:
        ProvenanceError: If no family matches.
    """
    if class_name in FAMILIES:
        return class_name
    for name, family in FAMILIES.items():
        if family.denoiser_name in component_names and family.identifying_component in component_names:
            return name
    raise ProvenanceError(f"{class_name} is not supported; the supported families are {format_items(list(FAMILIES))}")


def get_public_class(name: str) -> type[ProvenancePipeline]:
    """Import one of the three public pipeline classes."""
    return resolve_name(f"diffusers_provenance:{name}")


@cache
def get_family_class(name: str) -> type[ProvenancePipeline]:
    """Return the pipeline class of the family `name`.

    Unless the family has an `implementation`, the class derives from the public class and Diffusers' class, and has
    the latter's name: `AutoPipelineForImage2Image.from_pipe` and `model_index.json` identify a pipeline by that name.
    """
    family = FAMILIES[name]
    if family.implementation:
        return resolve_name(f"{__package__}.{family.implementation}")
    base = resolve_name(f"{__package__}.{family.mixin}") if family.mixin else get_public_class(family.public_class_name)
    bases = base, resolve_name(f"diffusers:{name}")
    return type(name, bases, {"__module__": __name__, "stock_class": name, "denoiser_name": family.denoiser_name})


def __getattr__(name: str) -> type[ProvenancePipeline]:
    # `pickle` finds a class as an attribute of its module.
    if name not in FAMILIES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return get_family_class(name)
