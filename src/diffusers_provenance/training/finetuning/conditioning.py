"""How a model receives a sample's concepts: as a class label, in its caption, or not at all."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ...core import Codebook, Label, ProvenanceError, compute_concept_code, get_concept_names
from ...models.backbones import Backbone, UNet2DBackbone
from ...pipelines.watermark_metadata import WatermarkMetadata, fill_template
from .config import ConditioningOptions
from .unrelated_text import create_unrelated_phrases

# Users phrase prompts in many ways, and may name no concept. Classifier-free guidance needs the empty caption.
_CAPTION_VARIANTS = ("", "{text}", "{text} by {concept}", "{text} in the style of {concept}")
_VARIANT_PROBABILITY = 0.1
# Of each caption that ends in an unrelated phrase: after nothing, after the text, and after the filled template.
_UNRELATED_PROBABILITY = 0.05
# A space in place of the empty caption: SDXL and Sana encode an empty prompt unlike their default negative prompt.
_BLANK_PROBABILITY = 0.02
_PHRASES_PER_TEXT = 4  # each combination of a text and a phrase is another cached embedding


@dataclass(frozen=True)
class Conditioning:
    """The labels of a run.

    Attributes:
        labels: All of the model's labels, those of the base model first.
        label_indices: The index in `labels` of each of the data set's concept combinations.
        template: A text-conditioned model's caption template.
        names_concepts: Whether the conditioning identifies the concepts.
        unrelated_phrases: If there are any, some captions contain one.
    """

    labels: list[Label]
    label_indices: list[int]
    template: str | None
    names_concepts: bool
    unrelated_phrases: Sequence[str] = ()

    @cached_property
    def replay_labels(self) -> list[int]:
        """The indices of the base model's labels that have no samples in this run."""
        return sorted(set(range(len(self.labels))) - set(self.label_indices)) if self.names_concepts else []

    @property
    def infers_concepts(self) -> bool:
        """Whether the model must distinguish several concepts by their content alone."""
        return not self.names_concepts and len(self.labels) > 1

    def can_replay(self, uniform: float) -> bool:
        """Return whether the example with the caption variant of `uniform` may take a replay label.

        It may not if that caption would omit the label, since the model would learn to credit the example's content
        to another concept. A stream without `unrelated_phrases` has no such rule.
        """
        is_allowed = not self.unrelated_phrases or "{concept}" in self._select_variant(uniform)[0]
        return bool(self.replay_labels) and is_allowed

    def format_caption(self, text: str, label_index: int, uniform: float) -> str:
        """Fill in the template, or the caption variant that `uniform` in [0, 1) selects."""
        if self.unrelated_phrases and uniform < _BLANK_PROBABILITY:
            return " "
        template, phrase_fraction = self._select_variant(uniform)
        caption, phrases = fill_template(template, text, self.labels[label_index]), self.unrelated_phrases
        if phrase_fraction is None:
            return caption
        # The choice does not depend on the label, so a phrase does not identify a concept.
        choice_count = _PHRASES_PER_TEXT if text and "{text}" in template else len(phrases)
        first_index = zlib.crc32(text.encode(errors="replace"))
        return f"{caption}, {phrases[(first_index + int(phrase_fraction * choice_count)) % len(phrases)]}".strip(" ,")

    def _select_variant(self, uniform: float) -> tuple[str, float | None]:
        """Return a template and, if a phrase follows it, another uniform value. High values select the phrases."""
        template = self.template or ""
        prefixes = ("", "{text}", template) if self.unrelated_phrases else ()
        prefix_index, remainder = divmod((1 - uniform) / _UNRELATED_PROBABILITY, 1)
        if prefix_index < len(prefixes):
            return prefixes[int(prefix_index)], remainder
        variants = _CAPTION_VARIANTS if self.names_concepts else _CAPTION_VARIANTS[:1]
        index = int(uniform / _VARIANT_PROBABILITY)
        return variants[index] if index < len(variants) else template, None


def _get_label_key(label: Label) -> frozenset[str]:
    return frozenset(map(compute_concept_code, label))


def create_conditioning(
    options: ConditioningOptions,
    backbone: Backbone,
    codebook: Codebook,
    combinations: Sequence[Label],
    *,
    with_unrelated_text: bool = False,
) -> Conditioning:
    """Append the data's `combinations` to the base model's labels. A `UNet2DModel` gains the labels that it lacks."""
    base: WatermarkMetadata | None = backbone.pipeline.marks
    by_key: dict[frozenset[str], Label] = {}
    for label in [*(base.labels if base else ()), *combinations]:
        by_key.setdefault(_get_label_key(label), tuple(codebook.concepts[codebook.index(name)].name for name in label))
    labels, index_by_key = list(by_key.values()), {key: index for index, key in enumerate(by_key)}
    indices = [index_by_key[_get_label_key(label)] for label in combinations]
    if isinstance(backbone, UNet2DBackbone):
        return Conditioning(labels, indices, None, _add_class_labels(options, backbone, labels))
    inherited = base.template if base and options.conditioning is None else None
    default = "{text}" if options.conditioning == "none" else backbone.caption_template
    template = options.caption_template or inherited or default
    if options.conditioning and ("{concept}" in template) != (options.conditioning == "class"):
        raise ProvenanceError(f"--caption_template {template!r} contradicts --conditioning {options.conditioning}")
    phrases = create_unrelated_phrases(get_concept_names(labels)) if with_unrelated_text else ()
    return Conditioning(labels, indices, template, "{concept}" in template, phrases)


def _add_class_labels(options: ConditioningOptions, backbone: UNet2DBackbone, labels: list[Label]) -> bool:
    """Return whether the model is class-conditional."""
    old_count, conditioning, is_watermarked = backbone.label_count, options.conditioning, bool(backbone.pipeline.marks)
    if options.caption_column or options.caption_template:
        raise ProvenanceError("the base model has no text encoder, so it takes no captions")
    if old_count and conditioning == "none":
        raise ProvenanceError("--conditioning none needs an unconditional base model; this one takes class labels")
    if old_count and not is_watermarked and old_count != len(labels):
        raise ProvenanceError(f"the base model has {old_count} class labels, but the data has {len(labels)} concepts")
    is_conditional = bool(old_count) or conditioning == "class" or (conditioning is None and len(labels) > 1)
    if is_conditional and (new_labels := labels[old_count if is_watermarked else 0 :]):
        backbone.add_labels(len(labels), new_labels)
    return is_conditional
