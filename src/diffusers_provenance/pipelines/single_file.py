"""Single-file checkpoints. Diffusers converts their tensor names, and a second repository provides what they lack."""

import glob
import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple, override

lazy import torch
lazy from accelerate import init_empty_weights
lazy from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
lazy from diffusers.loaders.single_file_utils import (
    DIFFUSERS_DEFAULT_PIPELINE_PATHS,
    create_diffusers_clip_model_from_ldm,
    infer_diffusers_model_type,
)
lazy from safetensors.torch import load_file

from ..core import ModelCardMetadata, PathLike, ProvenanceError, format_items
from ..hub.download import pop_hub_options, resolve_directory
from .families import FAMILIES
from .loading import ModelRepository
from .pickled_weights import PICKLE_SUFFIXES, describe_file_conversion

logger = logging.getLogger(__name__)

type Tensors = dict[str, torch.Tensor]

_HUB_FILE = re.compile(
    r"(https://(huggingface|hf)\.co/)?(?P<repo_id>\w[\w.-]*/\w[\w.-]*)/((blob|resolve)/(?P<revision>[^/]+)/)?(?P<path>.+)"
)
_DENOISER_PREFIX = "model.diffusion_model."
# The other components that are read from a file, by name and class, with the prefixes of their tensors.
_COMPONENT_PREFIXES = {
    ("vae", "AutoencoderKL"): ("first_stage_model.", "vae."),
    ("text_encoder", "CLIPTextModel"): ("cond_stage_model.", "conditioner.embedders.0."),
    ("text_encoder_2", "CLIPTextModelWithProjection"): ("conditioner.embedders.1.",),
}
_QUANTIZATION_SUFFIXES = ("scale_weight", "weight_scale", "scaled_fp8")
_CONFIG_OPTION = "`config=` (--single_file_config in training)"


class HubFile(NamedTuple):
    """A file in a Hub repository."""

    repo_id: str
    revision: str | None
    path: str


def is_single_file(name: PathLike) -> bool:
    """Return whether `name` refers to a weight file, as opposed to a directory or a repository."""
    is_repo_id = isinstance(name, str) and name.count("/") == 1 and not Path(name).parent.is_dir()
    return Path(name).suffix in (".safetensors", *PICKLE_SUFFIXES) and not (Path(name).is_dir() or is_repo_id)


def parse_hub_file(name: PathLike) -> HubFile | None:
    """Parse `owner/repo/file.safetensors` or the file's URL. Anything else, a local file included, gives `None`."""
    if not (isinstance(name, str) and is_single_file(name)) or Path(name).exists():
        return None
    return HubFile(*match.group(*HubFile._fields)) if (match := _HUB_FILE.fullmatch(name)) else None


def open_repository(name: PathLike, options: dict[str, Any]) -> ModelRepository:
    """Open a directory, a Hub id or a single file, and remove the `options` that this consumes."""
    hub_options = pop_hub_options(options)
    if is_single_file(name):
        return SingleFileRepository(name, options.pop("config", None), **hub_options)
    return ModelRepository(name, **hub_options)


class SingleFileRepository(ModelRepository):
    """A safetensors file with a denoiser, and possibly an autoencoder and CLIP text encoders.

    Args:
        name: A local path, `owner/repo/file.safetensors`, or the URL of a file on the Hub.
        config: The directory or Hub id with the configs and the other components. By default, the one that Diffusers
            infers from the file's tensors.
        **hub_options: Download options. `revision` applies to the file only.
    """

    def __init__(self, name: PathLike, config: PathLike | None, **hub_options: Any) -> None:
        self.name, self._hub_file = name, parse_hub_file(name)
        revision = hub_options.pop("revision", None) or (self._hub_file and self._hub_file.revision)
        self._file_options = hub_options | {"revision": revision}
        self._path = self._resolve_file()
        with self.wrap_errors():
            tensors = load_file(self._path)  # memory-mapped
        self._tensor_names = list(tensors)
        super().__init__(config or self._infer_config(tensors), **hub_options)
        # Any watermarks of the config's repository are in the denoiser that the file replaces.
        self.name, self.marks = name, None
        self.index.pop("safety_checker", None)

    def _resolve_file(self) -> Path:
        hub_file, path = self._hub_file, Path(self.name)
        if not (hub_file or path.is_file()):
            raise ProvenanceError(f"{self.name} is not a file")
        if path.suffix in PICKLE_SUFFIXES:
            source = (hub_file.path, hub_file.repo_id, self._file_options["revision"]) if hub_file else (path,)
            instruction = describe_file_conversion(*source)
            raise ProvenanceError(f"{self.name} is a pickle, which can execute code. {instruction}")
        if not hub_file:
            return path
        path = resolve_directory(hub_file.repo_id, [glob.escape(hub_file.path)], **self._file_options) / hub_file.path
        if not path.is_file():
            raise ProvenanceError(f"{hub_file.repo_id} has no file {hub_file.path}")
        return path

    def _infer_config(self, tensors: Tensors) -> str:
        model_type = infer_diffusers_model_type(tensors)
        # Diffusers reports every unknown model as "v1". The tensors of a "v2" model do not reveal its prediction type.
        if model_type == "v2" or (model_type == "v1" and f"{_DENOISER_PREFIX}input_blocks.0.0.weight" not in tensors):
            remedy = f"pass the directory or Hub id with its configs and other components as {_CONFIG_OPTION}"
            raise ProvenanceError(f"cannot infer the model that {self.name} belongs to: {remedy}")
        config = DIFFUSERS_DEFAULT_PIPELINE_PATHS[model_type]["pretrained_model_name_or_path"]
        logger.info(f"Using the configs of {config} for {self.name}.")
        return str(config)

    @override
    def load_codebook(self) -> None:
        return None

    @override
    def load_card_metadata(self) -> ModelCardMetadata:
        """Read the licence of the file's repository. A local file gets that of the config's repository."""
        if self._hub_file:
            return ModelRepository(self._hub_file.repo_id, **self._file_options).load_card_metadata()
        metadata = super().load_card_metadata()
        return ModelCardMetadata(licence=metadata.licence, licence_text=metadata.licence_text)

    @override
    def preload_components(self, names: Collection[str], dtypes: dict[str, torch.dtype]) -> dict[str, Any]:
        models = {name: self.load_model(name, dtypes[name]) for name in names if self._get_prefixes(name)}
        return models | ({"safety_checker": None} if "safety_checker" in names else {})  # as in Diffusers

    @override
    def load_model(self, name: str, dtype: torch.dtype, variant: str | None = None) -> Any:
        if not (prefixes := self._get_prefixes(name)):
            return super().load_model(name, dtype, variant)
        model_class = self.get_component_class(name)
        with self.wrap_errors():
            tensors = {key: tensor for key, tensor in load_file(self._path).items() if key.startswith(prefixes)}
            if name.startswith("text_encoder"):
                model = create_diffusers_clip_model_from_ldm(model_class, tensors, name, str(self.directory), dtype)
                self._check_keys(name, "missing", [key for key, value in model.named_parameters() if value.is_meta])
                return model
            tensors = self._convert_tensors(name, tensors)
            return model_class.from_single_file(tensors, config=str(self.directory), subfolder=name, dtype=dtype)

    def _get_prefixes(self, name: str) -> tuple[str, ...]:
        """Return the prefixes of a component's tensors in the file, or none if the file does not provide it."""
        if name == FAMILIES[self.family_name].denoiser_name:
            return self._select_prefixes((_DENOISER_PREFIX,)) or ("",)
        class_name = self.index[name][1] if name in self.component_names else ""
        return self._select_prefixes(_COMPONENT_PREFIXES.get((name, class_name), ()))

    def _select_prefixes(self, prefixes: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(prefix for prefix in prefixes if any(key.startswith(prefix) for key in self._tensor_names))

    def _convert_tensors(self, name: str, tensors: Tensors) -> Tensors:
        """Return `tensors` under Diffusers' names. Its own loader only warns of tensors that do not fit the config."""
        model_class, config = self.get_component_class(name), self.read_json(f"{name}/config.json")
        if model_class.__name__ not in SINGLE_FILE_LOADABLE_CLASSES:
            raise ProvenanceError(f"cannot load {self.name}: a {model_class.__name__} has no single-file format")
        if any(key.endswith(_QUANTIZATION_SUFFIXES) or not value.is_floating_point() for key, value in tensors.items()):
            raise ProvenanceError(f"{self.name} is quantised: use a file in bfloat16, float16 or float32")
        with init_empty_weights():
            expected_keys = model_class.from_config(config).state_dict().keys()
        converted = {key.removeprefix(_DENOISER_PREFIX): tensor for key, tensor in tensors.items()}
        if len(converted.keys() & expected_keys) < len(converted) / 2:  # the original layout
            convert_checkpoint = SINGLE_FILE_LOADABLE_CLASSES[model_class.__name__]["checkpoint_mapping_fn"]
            try:
                converted = convert_checkpoint(checkpoint=tensors, config=config)
            except LookupError:  # the converters index the tensors that they expect
                converted = {}
        self._check_keys(name, "missing", expected_keys - converted.keys())
        self._check_keys(name, "unexpected", converted.keys() - expected_keys)
        return converted

    def _check_keys(self, name: str, kind: str, keys: Collection[str]) -> None:
        if keys:
            finding = f"{self.name} does not match the {name} of {self.source}: {kind} {format_items(sorted(keys), 3)}"
            raise ProvenanceError(f"{finding}. If it belongs to another model, pass that as {_CONFIG_OPTION}")
