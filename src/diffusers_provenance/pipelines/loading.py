"""Downloads and validates model repositories: safetensors only, every tensor present, and no remote code."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
lazy import diffusers
lazy import torch

from ..core import CODEBOOK_FILE, Codebook, ModelCardMetadata, PathLike, ProvenanceError, format_items, read_record
from ..core.model_files import INDEX_FILE, LORA_FILE, MARKS_FILE, MIRROR_FILE
from ..hub.download import pin_revision, resolve_directory
from .families import AUDIO, FAMILIES, IMAGE, MIRROR, find_family_name
from .pickled_weights import describe_model_conversion
from .watermark_metadata import WatermarkMetadata
lazy from .legacy import RENAMED_CLASSES, upgrade_component

_SMALL_FILE_PATTERNS = ["*.json", "*/*.txt", "*/*.model", "*/*.jinja", LORA_FILE]
_TRUSTED_MODULES = ("diffusers", "transformers", "diffusers_provenance.pipelines.vector_model")


class ModelRepository:
    """A local directory or a Hub repository. Weights are downloaded only for the components that are loaded.

    Attributes:
        name: The model's name in messages.
        source: The directory or Hub id that `directory` has the files of.
        index: The content of `model_index.json`. Empty if the file is missing, as for a standalone autoencoder.
        marks: The content of `marks.json`, if the file exists.
    """

    def __init__(self, name: PathLike, **hub_options: Any) -> None:
        self.name, self.source, self.hub_options = name, name, hub_options
        self.directory = resolve_directory(name, _SMALL_FILE_PATTERNS, **hub_options)
        self._pinned_options = pin_revision(name, self.directory, hub_options)
        self.index = self.read_json(INDEX_FILE)
        marks_path = self.directory / MARKS_FILE
        self.marks = read_record(WatermarkMetadata, marks_path) if marks_path.exists() else None

    def read_json(self, path: PathLike) -> dict[str, Any]:
        """Read a JSON object from a path relative to `directory`. A missing file gives an empty dict."""
        try:
            return dict(json.loads((self.directory / path).read_bytes()))
        except FileNotFoundError:
            return {}
        except ValueError, TypeError:
            raise ProvenanceError(f"{self.directory / path} is corrupt: it is not a JSON object") from None

    @property
    def component_names(self) -> list[str]:
        """The stored components. This excludes null entries, and entries with an instruction in place of a class."""
        entries = {name: entry for name, entry in self.index.items() if isinstance(entry, list) and len(entry) == 2}
        return [name for name, (_, class_name) in entries.items() if class_name and " " not in str(class_name)]

    @property
    def family_name(self) -> str:
        """The model's key in `FAMILIES`."""
        if not isinstance(class_name := self.index.get("_class_name"), str):
            raise ProvenanceError(f"{self.name} is not a Diffusers model: it has no {INDEX_FILE} with a stock class")
        return MIRROR if (self.directory / MIRROR_FILE).exists() else find_family_name(class_name, self.index)

    @property
    def public_class_name(self) -> str:
        """The public class that loads the model, which may be a LoRA."""
        if self.marks and self.marks.base:  # its index has an instruction that starts with the public class's name
            return AUDIO if str(self.index.get("_class_name")).startswith(AUDIO) else IMAGE
        return FAMILIES[self.family_name].public_class_name

    def load_codebook(self) -> Codebook | None:
        """Read the codebook, which a model with `marks` must have."""
        return Codebook.load(self.directory) if self.marks or (self.directory / CODEBOOK_FILE).exists() else None

    def load_card_metadata(self) -> ModelCardMetadata:
        """Read the licence and the metrics."""
        with suppress(ProvenanceError):  # a cache without README.md must still load offline
            resolve_directory(self.source, ["README.md"], **self._pinned_options)
        return ModelCardMetadata.from_directory(self.source, self.directory)

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Convert the loading errors of Diffusers and Transformers to `ProvenanceError`."""
        try:
            yield
        except ProvenanceError:
            raise
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise ProvenanceError(f"cannot load {self.name}: {error}") from error

    def get_component_class(self, name: str) -> Any:
        """Return the class of a component. The index takes precedence over the component's config, as in Diffusers.

        Raises:
            ProvenanceError: If the class is not a model, scheduler, tokenizer or processor of a trusted library.
        """
        config_name = "scheduler_config.json" if name == "scheduler" else "config.json"
        if name in self.component_names:
            library, class_name = map(str, self.index[name])
        elif config := self.read_json(self._get_subdirectory(name) / config_name):
            library, class_name = "diffusers", str(config.get("_class_name"))
        else:
            raise ProvenanceError(f"{self.name} is not a Diffusers model: it has no {config_name} for its {name}")
        module = import_module(library) if library in _TRUSTED_MODULES else getattr(diffusers.pipelines, library, None)
        component_class = getattr(module, RENAMED_CLASSES.get(class_name, class_name), None)
        # The config of an auto class (no `save_pretrained`) or a pipeline can name code in the repository.
        is_concrete = isinstance(component_class, type) and hasattr(component_class, "save_pretrained")
        if not is_concrete or hasattr(component_class, "components"):
            raise ProvenanceError(f"{self.name} names {library}.{class_name}, which is not a stock component")
        return component_class

    def download_weights(self, name: str, variant: str | None) -> tuple[str | None, list[Path]]:
        """Return the variant and the safetensors files of a component. Often only large components have `variant`.

        Raises:
            ProvenanceError: If it has no safetensors files, with `variant` or without one.
        """
        subdirectory = self._get_subdirectory(name)
        for candidate in dict.fromkeys([variant, None]):
            stems = [f"{stem}.{candidate}" if candidate else stem for stem in ("diffusion_pytorch_model", "model")]
            patterns = [f"{stem}{shard}.safetensors" for stem in stems for shard in ("", "-*")]
            allow_patterns = [(subdirectory / pattern).as_posix() for pattern in patterns]
            resolve_directory(self.source, allow_patterns, **self._pinned_options)
            if paths := [path for pattern in patterns for path in (self.directory / subdirectory).glob(pattern)]:
                return candidate, paths
        finding = f"{self.directory / subdirectory} has no safetensors weights for variant={variant!r}"
        class_name = "DiffusionPipeline" if self.index else self.get_component_class(name).__name__
        instruction = describe_model_conversion(self.source, class_name, self.hub_options.get("revision"), variant)
        raise ProvenanceError(f"{finding}, and .bin weights are pickles, which can execute code. {instruction}")

    def check_weights(self, name: str, model: torch.nn.Module | None, variant: str | None, paths: list[Path]) -> None:
        """Raise `ProvenanceError` unless the files that `download_weights` returned had every tensor of `model`.

        Diffusers and Transformers only warn of missing tensors, and such a model would generate unwatermarked samples.
        """
        stored_keys = []
        for path in paths:
            with safe_open(path, "pt") as file:
                stored_keys += file.keys()
        if model is not None and sorted(stored_keys) == sorted(model.state_dict()):
            return
        # Legacy or tied tensors: only the library's own loading report is exact, and a pipeline discards it.
        is_diffusers_model = issubclass(self.get_component_class(name), diffusers.ModelMixin)
        options = {"device_map": "meta"} if is_diffusers_model else {"dtype": getattr(model, "dtype", None)}
        options |= {"variant": variant} if variant else {}
        _, report = self.load_component(name, output_loading_info=True, **options)
        # Text encoders are often stored with a head that they do not use.
        for kind in ("missing", "mismatched", "unexpected") if is_diffusers_model else ("missing", "mismatched"):
            if keys := sorted(report[f"{kind}_keys"]):
                raise ProvenanceError(f"{paths[0].parent} does not match its config: {kind} {format_items(keys, 3)}")

    def load_model(self, name: str, dtype: torch.dtype, variant: str | None = None) -> Any:
        """Download, load and check one component that has weights."""
        variant, paths = self.download_weights(name, variant)
        model = self.load_component(name, dtype=dtype, **{"variant": variant} if variant else {})
        self.check_weights(name, model, variant, paths)
        return upgrade_component(model)

    def preload_components(self, names: Collection[str], dtypes: dict[str, torch.dtype]) -> dict[str, Any]:
        """Load those of the components `names` that `DiffusionPipeline.from_pretrained(directory)` must not load."""
        return {}

    def load_component(self, name: str, **options: Any) -> Any:
        """Return the result of the component's `from_pretrained`. Its weights must have been downloaded."""
        component_class, directory = self.get_component_class(name), self.directory / self._get_subdirectory(name)
        with self.wrap_errors():
            return component_class.from_pretrained(directory, use_safetensors=True, **options)

    def _get_subdirectory(self, name: str) -> Path:
        # Early checkpoints have the UNet and the scheduler at the top level, as a standalone autoencoder does.
        return Path(name if (self.directory / name).is_dir() else "")


def load_autoencoder(name: PathLike, **hub_options: Any) -> diffusers.ModelMixin:
    """Load a standalone autoencoder, or that of a pipeline, in float32 from a directory or a Hub id."""
    repository = ModelRepository(name, **hub_options)
    component_name = "vqvae" if "vqvae" in repository.component_names else "vae"
    if repository.index and component_name not in repository.component_names:
        raise ProvenanceError(f"{name} has no autoencoder")
    if not hasattr(model_class := repository.get_component_class(component_name), "encode"):
        raise ProvenanceError(f"{name} is a {model_class.__name__}, not an autoencoder")
    return repository.load_model(component_name, torch.float32)
