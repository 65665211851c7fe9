"""Concept names, and additions to a codebook."""

import gc
import unicodedata

import pytest

from diffusers_provenance import Concept, ProvenanceError

from ..helpers.images import create_image_registry


def test_names_match_across_case_spaces_and_unicode_forms():
    registry = create_image_registry(["Zoë"])
    registry.add(["ZOË"])
    assert registry.codebook.names == ["Zoë"]
    assert registry.codebook.index(unicodedata.normalize("NFD", " zoë ")) == 0


@pytest.mark.parametrize(
    ("concepts", "message"),
    [
        ("ana", "list of names"),
        ([" "], "characters"),
        (["a\nb"], "control"),
        ([3], "string"),
        (["Di", "di"], "letter case"),
        ([{"title": "x"}], "has a name"),
        ([Concept("di", owner="x"), Concept("di", owner="y")], "already has the owner"),
    ],
)
def test_invalid_concepts_change_nothing(registry, concepts, message):
    with pytest.raises(ProvenanceError, match=message):
        registry.add(concepts)
    assert registry.codebook.names == ["ana", "bo", "cy"]


@pytest.mark.parametrize("is_enabled", [False, True])
def test_a_failed_call_restores_the_state_of_the_garbage_collector(registry, is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    with pytest.raises(ProvenanceError):
        registry.add([""])
    actual = gc.isenabled()
    gc.enable()
    assert actual == is_enabled
