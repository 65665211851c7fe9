"""ProMark's pipeline. Sampling is unchanged, because the watermarks are in the denoiser's weights."""

import inspect
from collections.abc import Mapping
from typing import Any, Self, override

from ..core import PathLike, ProvenanceError
from ..models.autoencoders import AutoencoderAdapter
from .adapters import AdapterPipeline
from .call_defaults import SAMPLE_SHAPE_KEY
from .families import IMAGE
from .single_file import is_single_file


class WatermarkedLDMPipeline(AdapterPipeline):
    """An image pipeline whose weights embed the watermark of a concept in every sample (ProMark).

    Create it with `from_pretrained` or `from_pipe`, which return the subclass for the model's family. For a
    text-to-image model that is also a subclass of Diffusers' pipeline, with all its arguments and methods, and it
    generates the trained size by default. For a `UNet2DModel` it is `WatermarkedUNet2DPipeline`, whose prompts are the
    names in `labels`.

    A LoRA is fused into the base model that it names. Pass `base_model=` to `from_pretrained` to name another base
    model, and `fuse=False` to keep the LoRA as an adapter.

    Example:
        ```python
        from diffusers_provenance import Registry, WatermarkedLDMPipeline

        pipe = WatermarkedLDMPipeline.from_pretrained("studio-v1")  # needs no secret key
        image = pipe(pipe.labels[0]).images[0]
        result = Registry.from_pretrained("studio-v1-registry").attribute(image)
        ```
    """

    modality = "image"
    _model_description = "an image model without a mirror map"
    _public_class_name = IMAGE

    @classmethod
    def from_single_file(cls, pretrained_model_link_or_path: PathLike, **options: Any) -> Self:
        """Load a single-file checkpoint: a whole Stable Diffusion or SDXL model, or only a denoiser.

        Args:
            pretrained_model_link_or_path: A local `.safetensors` file, `owner/repo/file.safetensors`, or its URL.
            **options: Those of `from_pretrained`. `config` is the directory or Hub id with the configs and with the
                components that the file lacks. By default it is inferred from the file's tensors.

        Returns:
            An instance of the subclass for the model's family.

        Raises:
            ProvenanceError: If the file is a pickle, is quantised or does not match `config`, or if `config` is
                missing and cannot be inferred.

        Example:
            ```python
            pipe = WatermarkedLDMPipeline.from_single_file("flux1-dev.safetensors", config="acme/flux-base")
            ```
        """
        if not is_single_file(pretrained_model_link_or_path):
            raise ProvenanceError(f"{pretrained_model_link_or_path} is not a .safetensors file: use from_pretrained")
        return cls.from_pretrained(pretrained_model_link_or_path, **options)

    @property
    def sample_shape(self) -> tuple[int, int]:
        """The default height and width, in pixels."""
        config = self.denoiser.config
        if shape := config.get(SAMPLE_SHAPE_KEY):
            return shape[0], shape[1]
        if (size := config.get("sample_size") or getattr(self, "default_sample_size", None)) is None:
            raise ProvenanceError("the model's config has no sample_size; to train it, pass --resolution")
        return _scale_size(size, self._get_latent_stride())

    def _get_latent_stride(self) -> int:
        if hasattr(self, "vae_scale_factor"):
            return int(self.vae_scale_factor)
        return 1 if self.vae is None else AutoencoderAdapter(self.vae).stride

    @override
    def _get_call_defaults(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        # Sana's binning generates at the base model's size and resizes the result, which weakens the watermark.
        defaults: dict[str, Any] = {"use_resolution_binning": False}
        if arguments.get("image") is None:  # FLUX.2 takes the size from a reference image
            defaults["height"], defaults["width"] = self.sample_shape
        if self.stock_class == "FluxPipeline" and self.tokenizer_2 is not None:
            # FLUX.1 attends to T5's padding, so the length must be that of training.
            stock_length = inspect.signature(self.__call__).parameters["max_sequence_length"].default
            defaults["max_sequence_length"] = min(stock_length, self.tokenizer_2.model_max_length)
        return defaults

    @override
    def get_sample_size(self) -> int | tuple[int, int]:
        height, width = (side // self._get_latent_stride() for side in self.sample_shape)
        return height if height == width else (height, width)

    @override
    def set_sample_size(self, size: int | tuple[int, int]) -> None:
        if self.denoiser_name != "unet":
            self.denoiser.register_to_config(**{SAMPLE_SHAPE_KEY: _scale_size(size, self._get_latent_stride())})
            return
        super().set_sample_size(size)
        # The constructors of the SDXL and Stable Diffusion pipelines cache these.
        self.default_sample_size, self._is_unet_config_sample_size_int = size, isinstance(size, int)


def _scale_size(size: int | tuple[int, int], stride: int) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    return stride * height, stride * width
