"""`watermark_pipeline`, and the subclass of a pipeline's class that it returns."""

import copy
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, wraps
from typing import Any, ClassVar, NoReturn

import diffusers
from diffusers import DiffusionPipeline, ModularPipeline
from diffusers.utils import BaseOutput

from ...core import PathLike, ProvenanceError
from ...outputs import OutputLog
from ...registry import Registry
from ...registry.handlers.batches import list_names
from ..output_types import check_decoded_output
from .locks import lock_components
from .media_fields import MEDIA_FIELDS, check_field_names, list_tuple_names
from .watermarker import CallConcepts, Names, OutputWatermarker


def watermark_pipeline[P](
    pipeline: P,
    registry: Registry | Sequence[Registry],
    *,
    concept: Names | None = None,
    output_log: OutputLog | PathLike | None = None,
    sampling_rate: int | None = None,
) -> P:
    """Make any Diffusers pipeline watermark and verify its images, video frames or audio. It needs no training.

    The result takes the pipeline's arguments, and `concepts`: one entry for each output, which is a name or a list of
    up to 8 names, or one name for all outputs. Threads may call it concurrently. A call that cannot mark every output
    raises `ProvenanceError`. The watermark is not in the weights, so the result cannot be saved or pickled.

    The first call of this function wraps Diffusers' `from_pipe` methods, so that a pipeline derived from a watermarked
    one is watermarked too. They behave as before for every other pipeline.

    Args:
        pipeline: A `DiffusionPipeline` or a `ModularPipeline`. It is not modified, and its outputs stay unmarked.
        registry: An image registry for images and video, an audio registry, or one of each for video with sound.
        concept: The concept, or several, of every output of a call without `concepts`.
        output_log: An `OutputLog`, or its path, that records each output. A call's result then has `output_ids`.
        sampling_rate: The sampling rate of the audio in Hz, for a custom pipeline that does not state it.

    Returns:
        An instance of a subclass of the pipeline's class, which shares its components.

    Raises:
        ProvenanceError: If `pipeline` is not a pipeline, two registries have the same modality, or `concept` is unknown
            or revoked.

    Example:
        ```python
        from diffusers import DiffusionPipeline
        from diffusers_provenance import watermark_pipeline

        pipe = watermark_pipeline(DiffusionPipeline.from_pretrained("acme/base"), registry)
        images = pipe(["a fox", "a cat"], concepts=["customer-1", "customer-2"]).images
        ```
    """
    members = list(registry) if isinstance(registry, list | tuple) else [registry]
    registries: dict[str, Registry] = {x.codebook.modality: x for x in members if isinstance(x, Registry)}
    if not 0 < len(registries) == len(members):
        raise ProvenanceError(f"registry must be a Registry, or a list with one for each modality, got {registry!r}")
    if not isinstance(output_log, OutputLog | None):
        output_log = OutputLog(output_log)
    return attach_watermarker(pipeline, OutputWatermarker(registries, concept, output_log, sampling_rate))


def attach_watermarker(pipeline: Any, watermarker: OutputWatermarker) -> Any:
    """Return a shallow copy of `pipeline` whose calls use `watermarker`, in place of any earlier one."""
    if not isinstance(pipeline, DiffusionPipeline | ModularPipeline):
        raise ProvenanceError(f"pipeline must be a Diffusers pipeline, got a {type(pipeline).__name__}")
    if not callable(pipeline):
        raise ProvenanceError(f"{type(pipeline).__name__} has no __call__ method: watermark its task's own pipeline")
    _wrap_from_pipe_methods()
    result = _create_instance(pipeline._original_class if isinstance(pipeline, _WatermarkMixin) else type(pipeline))
    # Containers are copied, so that `update_components` on one modular pipeline does not change the other's specs.
    vars(result).update({name: copy.copy(x) if type(x) in (dict, list) else x for name, x in vars(pipeline).items()})
    result._watermarker = watermarker
    return result


def propagate_watermarker[F: Callable[..., Any]](from_pipe: F) -> F:
    """Decorate the function of a `from_pipe` class method, so that a watermarked source gives a watermarked result."""

    @wraps(from_pipe)
    def derive_pipeline(cls: type, pipeline: Any, *args: Any, **kwargs: Any) -> Any:
        result = from_pipe(cls, pipeline, *args, **kwargs)
        watermarker = pipeline._watermarker if isinstance(pipeline, _WatermarkMixin) else None
        return result if watermarker is None else attach_watermarker(result, watermarker)

    return derive_pipeline  # type: ignore[return-value]


@cache
def _wrap_from_pipe_methods() -> None:
    """`from_pipe` belongs to the target's class and calls no hook of its source, so a subclass cannot intercept it."""
    auto_classes = [getattr(diffusers, name) for name in dir(diffusers) if name.startswith("AutoPipelineFor")]
    for cls in [DiffusionPipeline, *auto_classes]:
        cls.from_pipe = classmethod(propagate_watermarker(cls.from_pipe.__func__))


class _Components(dict[str, Any]):
    """The components of a watermarked pipeline. Unpacking them with `**`, which calls `keys`, issues a warning."""

    def __iter__(self) -> Iterator[str]:  # without this override, `**` bypasses `keys`
        return super().__iter__()

    def keys(self) -> Any:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("diffusers."):
            advice = "use from_pipe, or call watermark_pipeline on it"
            warnings.warn(f"a pipeline built from these components generates unmarked samples: {advice}", stacklevel=2)
        return super().keys()


class _WatermarkMixin:
    """Precedes the original class in the bases of a watermarked pipeline's class."""

    _original_class: ClassVar[type]
    _watermarker: OutputWatermarker | None = None  # unset after the constructor or `from_pretrained`

    @property
    def components(self) -> dict[str, Any]:
        return _Components(super().components)  # type: ignore[misc]

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ProvenanceError(
            "the saved model would generate unmarked images or audio, because the watermark is not in its weights: "
            "save the original pipeline, and watermark it again after loading"
        )

    push_to_hub = save_pretrained

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_instance, (self._original_class,), vars(self)  # the subclass cannot be imported by name

    def _generate_marked(self, args: tuple[Any, ...], kwargs: dict[str, Any], concepts: Any) -> Any:
        if self._watermarker is None:
            raise ProvenanceError(
                "this pipeline has no registry, so it would be unmarked: call watermark_pipeline on it"
            )
        call_concepts = self._watermarker.resolve_concepts(concepts)
        positional = inspect.signature(self._original_class.__call__).bind_partial(self, *args)
        positional.apply_defaults()
        check_decoded_output((positional.arguments | kwargs).get("output_type"))
        if isinstance(self, ModularPipeline):
            return _generate_modular_output(self, self._watermarker, call_concepts, *args, **kwargs)
        return _mark_output(self, self._watermarker, call_concepts, _run_original_call(self, *args, **kwargs))


def _run_original_call(pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    with lock_components(pipeline.components.values()):
        return pipeline._original_class.__call__(pipeline, *args, **kwargs)


def _mark_output(pipeline: Any, watermarker: OutputWatermarker, concepts: CallConcepts, output: Any) -> Any:
    """Return a `DiffusionPipeline`'s output object, tuple or bare batch with marked media."""
    if isinstance(output, dict):
        fields = dict(output)
    else:
        values = output if isinstance(output, tuple) else (output,)
        fields = dict(zip(list_tuple_names(pipeline._original_class, values), values, strict=True))
    check_field_names(pipeline, fields)
    updates = watermarker.mark_fields(pipeline, fields, concepts)
    if not isinstance(output, dict):
        values = tuple(updates.get(name, value) for name, value in fields.items())
        return values if isinstance(output, tuple) else values[0]
    for name, value in updates.items():
        if name in fields or not isinstance(output, BaseOutput):
            output[name] = value
        else:  # not a key, so that the output's length and tuple form are unchanged
            setattr(output, name, value)
    return output


def _generate_modular_output(
    pipeline: Any,
    watermarker: OutputWatermarker,
    concepts: CallConcepts,
    /,
    state: Any = None,
    output: str | list[str] | None = None,
    **inputs: Any,
) -> Any:
    """Call a `ModularPipeline` for its entire state, mark the media in it, and then select the requested `output`."""
    if output is not None and not MEDIA_FIELDS.keys() & list_names(output):
        raise ProvenanceError(f"output={output!r} would return unmarked samples: select 'images', 'videos' or 'audio'")
    state = _run_original_call(pipeline, state, **inputs)
    check_decoded_output(state.get("output_type"))
    # The state also contains the inputs, such as the `image` of an image-to-image call.
    output_names = {parameter.name for parameter in pipeline._blocks.intermediate_outputs}
    fields = {name: x for name, x in state.values.items() if name in output_names and x is not inputs.get(name)}
    state.values.update(watermarker.mark_fields(pipeline, fields, concepts))
    return state if output is None else state.get(output)


@cache
def _create_subclass(original_class: type) -> type:
    """The subclass keeps the name, by which `AutoPipelineForImage2Image.from_pipe` and its siblings dispatch."""

    def call(self: _WatermarkMixin, *args: Any, concepts: Any = None, **kwargs: Any) -> Any:
        return self._generate_marked(args, kwargs, concepts)

    signature = inspect.signature(original_class.__call__)
    concepts = inspect.Parameter("concepts", inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), concepts], key=lambda parameter: parameter.kind)
    vars(call)["__signature__"], call.__doc__ = (
        signature.replace(parameters=parameters),
        original_class.__call__.__doc__,
    )
    namespace = {"__call__": call, "__module__": __name__, "_original_class": original_class}
    return type(original_class.__name__, (_WatermarkMixin, original_class), namespace)


def _create_instance(original_class: type) -> Any:
    return object.__new__(_create_subclass(original_class))
