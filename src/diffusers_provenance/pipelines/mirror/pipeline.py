"""The public pipeline of mirror models, for tables and for images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, override

import numpy as np
import torch
from diffusers import ImagePipelineOutput, ModelMixin, SchedulerMixin
from diffusers.utils import BaseOutput
from numpy.typing import NDArray
from torch import Tensor
lazy import pandas as pd

from ...core import Label, ProvenanceError, read_record, write_file
from ...core.model_files import MIRROR_FILE
from ...mirror import Constraint, from_settings
from ...registry import Registry
from ..base import format_instruction
from ..denoising import ClassLabels, Generators, StepCallback, prepare_class_labels
from ..families import MIRROR
from ..loading import ModelRepository
from ..output_types import Images, check_decoded_output
from ..serving.pipeline import attach_watermarker
from ..serving.watermarker import OutputWatermarker
from .bound import Replicates
from .images import create_image_mapper, denoise_images, estimate_image_likelihoods, load_conditioning_images
from .space import MirrorSpaceConfig
from .tables import TablePipelineMixin


@dataclass
class MirrorPipelineOutput(BaseOutput):
    """The output of a tabular model.

    Attributes:
        samples: The rows, `(samples, columns)`.
        labels: The class name of each row, for a conditional model.
    """

    samples: NDArray | Tensor
    labels: list[str] | None = None


class MirrorDiffusionPipeline(TablePipelineMixin):
    """Generates table rows or images that are inside a convex set by construction (Mirror Diffusion).

    Without a `constraint` it is MDM-dual: each image is mapped into the secret polytope of a concept, which is its
    watermark. For MDM-proj, which needs no training, see `project`.

    Args:
        unet: The denoiser: a `VectorModel` for rows, or a `UNet2DModel` for images in [-1, 1].
        scheduler: Any Diffusers scheduler that matches the denoiser's noise schedule.
        constraint: The convex set, or `None` for MDM-dual.
        space: The column and class names.
        registry: MDM-dual's secret registry, with the `polytope` codec. It is never saved with the model.
            `from_pretrained` also accepts its directory or Hub id.

    Raises:
        ProvenanceError: If `unet` is a `VectorModel` and `constraint` is `None`.

    Example:
        ```python
        from diffusers_provenance import MirrorDiffusionPipeline

        pipe = MirrorDiffusionPipeline.from_pretrained("soils")
        table = pipe.sample_table(100, conditions={"site": "north"})

        dual = MirrorDiffusionPipeline.from_pretrained("dual", registry="dual-registry")
        image = dual(concept="ana").images[0]
        ```
    """

    modality = "image"
    model_cpu_offload_seq = "unet"
    _model_description = "a mirror model, which samples in a dual space"
    _callback_tensor_inputs = ("latents", "noise_pred")

    def __init__(
        self,
        unet: ModelMixin,
        scheduler: SchedulerMixin,
        constraint: Constraint | None = None,
        space: MirrorSpaceConfig | None = None,
        registry: Registry | None = None,
    ) -> None:
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler)
        self.constraint, self.space, self.registry = constraint, space or MirrorSpaceConfig(), registry
        if self.is_tabular and constraint is None:
            raise ProvenanceError("a VectorModel needs a constraint")

    @staticmethod
    def project[P](pipeline: P, registry: Registry, concept: str | Sequence[str]) -> P:
        """Wrap any image pipeline so that its outputs are watermarked and verified (MDM-proj).

        This is `watermark_pipeline(pipeline, registry, concept=concept)`, except that the result can be pickled. The
        pickle contains the secret key.

        Args:
            pipeline: The pipeline to wrap. It is not modified.
            registry: An image registry, usually with the `polytope` codec.
            concept: The concept that every image is attributed to, or several.

        Returns:
            An instance of a subclass of the pipeline's class, which shares its components.

        Raises:
            ProvenanceError: If `registry` is not for images, or does not contain `concept`.

        Example:
            ```python
            pipe = MirrorDiffusionPipeline.project(DiffusionPipeline.from_pretrained("acme/base"), registry, "ana")
            result = registry.attribute(pipe("a red fox").images[0])
            ```
        """
        if registry.codebook.modality != "image":
            raise ProvenanceError(f"MDM-proj needs a registry for images, got one for {registry.codebook.modality}")
        return attach_watermarker(pipeline, OutputWatermarker({"image": registry}, concept, allows_pickling=True))

    @classmethod
    @override
    def _load_components(cls, repository: ModelRepository, **options: Any) -> Self:
        space = read_record(MirrorSpaceConfig, repository.directory / MIRROR_FILE)
        options |= {"space": space, "constraint": None if space.constraint is None else from_settings(space.constraint)}
        if not isinstance(options.get("registry"), Registry | None):
            token = repository.hub_options.get("token")
            options["registry"] = Registry.from_pretrained(options["registry"], token=token)
        return super()._load_components(repository, **options)

    @override
    def _update_index(self, index: dict[str, Any]) -> dict[str, Any]:
        instruction = format_instruction(MIRROR, MIRROR)
        # For a Hub id, Diffusers first rejects the module of `VectorModel`. It quotes the first such list entry.
        return ({"_usage": [instruction]} if self.is_tabular else {}) | index | {"_class_name": instruction}

    @override
    def _save_metadata(self, directory: Path) -> None:
        super()._save_metadata(directory)
        space = self.space.replace(format_version=2, constraint=self.constraint and self.constraint.settings())
        write_file(directory / MIRROR_FILE, space.model_dump_json(indent=1).encode())

    @property
    def is_image_conditioned(self) -> bool:
        """Whether the model restores a degraded image."""
        return not self.is_tabular and self.unet.config.in_channels > self.unet.config.out_channels

    @property
    @override
    def conditioning_labels(self) -> list[Label]:
        return [(name,) for name in self.space.labels or map(str, range(self.unet.config.num_class_embeds or 0))]

    @property
    @override
    def default_label(self) -> Label:
        names = self.registry.codebook.names if self.registry and not self.constraint else []
        return tuple(names) if len(names) == 1 else ()

    @override
    def get_concept_kwargs(self, label: Label) -> dict[str, Any]:
        return {} if self.constraint or self.labels else {"concept": label or None}

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The size of a row in the dual space, or the default height and width of an image."""
        size = (self.unet.config.size,) if self.is_tabular else self.unet.config.sample_size
        return (size, size) if isinstance(size, int) else tuple(size)

    def _load_conditioning_images(self, image: Any) -> Tensor | None:
        if (image is not None) != self.is_image_conditioned:
            raise ProvenanceError(f"this model {'needs an' if image is None else 'takes no'} image= to restore")
        return None if image is None else load_conditioning_images(self.unet, image)

    @torch.no_grad()
    def __call__(
        self,
        prompt: str | Sequence[str] | None = None,
        *,
        class_labels: ClassLabels = None,
        image: Any = None,
        concept: str | Sequence[str] | None = None,
        batch_size: int = 1,
        num_inference_steps: int | None = None,
        eta: float = 0.0,
        generator: Generators = None,
        latents: Tensor | None = None,
        output_type: Literal["pil", "np", "pt"] | None = None,
        return_dict: bool = True,
        callback_on_step_end: StepCallback | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
    ) -> MirrorPipelineOutput | ImagePipelineOutput | tuple[Images]:
        """Generate `batch_size` samples for each label and each `image`.

        Args:
            prompt: One or more of `labels`. Without it or `class_labels`, a conditional model draws the labels.
            class_labels: Indices into `labels`, in place of `prompt`.
            image: The degraded image, or a batch of one size, for a restoration model: paths, PIL images or arrays.
            concept: The concept or concepts that MDM-dual embeds in every image. By default, each image's label.
            batch_size: The number of samples for each label and each `image`.
            num_inference_steps: The number of denoising steps. By default, 40 for rows and 20 for images.
            eta: DDIM's noise scale. Other schedulers ignore it.
            generator: The source of randomness, or one for each sample.
            latents: The initial noise in the dual space, with one entry for each sample.
            output_type: The format of the samples. By default, `"np"` (float64) for rows and `"pil"` for images.
            return_dict: Whether to return an output object instead of a tuple.
            callback_on_step_end: Called as `callback(pipeline, step, timestep, tensors)` after each step. It returns
                a dict, whose `latents` (in the dual space) are used from then on.
            callback_on_step_end_tensor_inputs: The keys of `tensors`: `latents` or `noise_pred`.

        Returns:
            An output with `samples` for a table or `images` for an image model, or a tuple that contains them.

        Raises:
            ProvenanceError: If a label or concept is unknown, the arguments do not fit the model, or MDM-dual has no
                registry.
            CannotCarryMark: If MDM-dual's watermark cannot be decoded from an image.

        Example:
            ```python
            rows = pipe("north", batch_size=100, generator=torch.manual_seed(0)).samples
            ```
        """
        check_decoded_output(output_type := output_type or ("np" if self.is_tabular else "pil"))
        if batch_size < 1 or (self.is_tabular and output_type == "pil"):
            raise ProvenanceError("batch_size must be at least 1, and the output_type of rows must be 'np' or 'pt'")
        if concept is not None and self.constraint is not None:
            raise ProvenanceError("this model has a constraint and no watermark, so it takes no concept")
        if latents is not None and prompt is None and class_labels is None and image is None:
            batch_size = len(latents)
        images, names = self._load_conditioning_images(image), None
        sample_count, labels = batch_size * (1 if images is None else len(images)), None
        # A table's classifier draws the classes in their proportions in the data.
        if prompt is not None or class_labels is not None or not self.unet.config.get("class_counts"):
            labels = prepare_class_labels(self, prompt, class_labels, sample_count, generator)
        if labels is not None:
            sample_count, names = len(labels), list(map(self.labels.__getitem__, labels.tolist()))
        if latents is not None and len(latents) != sample_count:
            raise ProvenanceError(f"got {len(latents)} latents for {sample_count} samples")
        options: dict[str, Any] = {"eta": eta, "generator": generator, "callback": callback_on_step_end}
        options["tensor_inputs"] = callback_on_step_end_tensor_inputs
        options["latents"], options["step_count"] = latents, num_inference_steps
        if self.is_tabular:
            output = MirrorPipelineOutput(*self._generate_rows(sample_count, labels, output_type, **options))
        else:
            concepts = names if names and not concept else [concept or self.default_label] * sample_count
            map_to_images = create_image_mapper(self.constraint, self.registry, self.codebook, concepts)
            if images is not None:
                images = images[torch.arange(sample_count) // batch_size % len(images)]
            size = self.sample_shape if images is None else images.shape[2:]
            dual = denoise_images(self, (sample_count, self.unet.config.out_channels, *size), labels, images, **options)
            output = ImagePipelineOutput(map_to_images(dual, output_type))
        self.maybe_free_model_hooks()
        return output if return_dict else (output[0],)

    @torch.no_grad()
    def log_likelihood(
        self,
        x: pd.DataFrame | NDArray | Tensor,
        prompt: str | Sequence[str] | None = None,
        *,
        class_labels: ClassLabels = None,
        image: Any = None,
        num_timesteps: int = 1000,
        generator: torch.Generator | None = None,
    ) -> pd.DataFrame | Tensor:
        """Estimate the paper's variational lower bound on `log p(x)`, conditioned on a row's condition columns.

        A sample's random numbers derive from its content, so its estimate is repeatable and does not depend on the
        other samples. Rows may be rounded, lie on the boundary or have missing cells, which are marginalised.

        Args:
            x: A DataFrame with all of the model's columns; rows `(samples, columns)`; or images
                `(samples, channels, height, width)` in [-1, 1].
            prompt: For an array and a conditional model, one of `labels`, or one for each sample.
            class_labels: Indices into `labels`, in place of `prompt`.
            image: The degraded images, for a restoration model.
            num_timesteps: The number of Monte Carlo terms for each sample. Fewer terms give a higher variance.
            generator: Selects other random numbers.

        Returns:
            For a DataFrame, the columns `log_likelihood` and `standard_error` in nats, with its index. For an array,
            a tensor of the bounds, on the CPU.

        Raises:
            ProvenanceError: If a sample lies outside the set, the labels do not match `x`, or the model is MDM-dual.

        Example:
            ```python
            outliers = pipe.log_likelihood(soils).nsmallest(10, "log_likelihood")
            ```
        """
        if self.constraint is None:
            raise ProvenanceError("log_likelihood needs a constraint, and that of MDM-dual is secret")
        replicates, images = Replicates.from_term_count(num_timesteps), self._load_conditioning_images(image)
        seed = int(torch.randint(1 << 62, (), generator=generator, device=generator.device)) if generator else 0
        has_labels = prompt is not None or class_labels is not None
        if isinstance(x, pd.DataFrame):
            if has_labels:
                raise ProvenanceError("the classes of a DataFrame are in its columns: pass no prompt or class_labels")
            return self._estimate_frame_likelihood(x, replicates, seed)
        labels = prepare_class_labels(self, prompt, class_labels, 1) if has_labels else None
        if self.labels and (labels is None or len(labels) not in (1, len(x))):
            raise ProvenanceError("a conditional model needs one label, or one for each point")
        primal = x.detach().cpu().double() if isinstance(x, Tensor) else torch.from_numpy(np.array(x, np.float64))
        if self.is_tabular:
            return self._estimate_array_likelihood(primal, labels, replicates, seed)
        return estimate_image_likelihoods(self, self.constraint, primal, labels, images, replicates, seed)
