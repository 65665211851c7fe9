"""The captions that a text-conditioned model is trained on."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from diffusers_provenance.training.finetuning.conditioning import Conditioning
from diffusers_provenance.training.finetuning.unrelated_text import create_unrelated_phrases

UNIFORM_VALUES = ((np.arange(2000) + 0.5) / 2000).tolist()
CONDITIONING = Conditioning([("ANA",), ("BO",)], [0], "{concept}, {text}", True, ("zzz",))


def compute_caption_percentages(conditioning):
    counts = Counter(conditioning.format_caption("TEXT", 0, uniform) for uniform in UNIFORM_VALUES)
    return {caption: 100 * count / len(UNIFORM_VALUES) for caption, count in counts.items()}


def test_captions_include_empty_unnamed_and_unrelated_ones():
    basic = dict.fromkeys(["", "TEXT", "TEXT by ANA", "TEXT in the style of ANA"], 10)
    unrelated = dict.fromkeys(["zzz", "TEXT, zzz", "ANA, TEXT, zzz"], 5)
    assert compute_caption_percentages(CONDITIONING) == basic | unrelated | {"ANA, TEXT": 45, "": 8, " ": 2}
    assert compute_caption_percentages(replace(CONDITIONING, unrelated_phrases=())) == basic | {"ANA, TEXT": 60}


def test_without_conditioning_no_caption_names_a_concept():
    percentages = compute_caption_percentages(replace(CONDITIONING, template="{text}", names_concepts=False))
    assert percentages == {"": 8, " ": 2, "TEXT": 75, "zzz": 5, "TEXT, zzz": 10}


def test_only_a_caption_that_names_the_concept_takes_a_replay_label():
    for uniform in UNIFORM_VALUES:
        assert CONDITIONING.can_replay(uniform) == ("BO" in CONDITIONING.format_caption("TEXT", 1, uniform))


def test_a_text_has_few_captions_and_a_phrase_alone_has_many():
    conditioning = replace(CONDITIONING, unrelated_phrases=create_unrelated_phrases([]))
    captions = compute_caption_percentages(conditioning)
    assert sum("TEXT" in caption for caption in captions) == 4 + 2 * 4
    assert sum("TEXT" not in caption for caption in captions) > 90


@pytest.mark.parametrize("concept", ["Castle", "red_castle", "the castle's owner"])
def test_an_unrelated_phrase_names_no_concept(concept):
    assert "castle" in " ".join(create_unrelated_phrases(["ana"]))
    assert "castle" not in " ".join(create_unrelated_phrases([concept]))
