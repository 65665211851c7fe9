"""Several registries under one false-positive rate."""

import pytest

from diffusers_provenance import ProvenanceError, Registries

from ..helpers.audio import create_audio_registry
from ..helpers.images import create_image_registry, create_photo, get_names


def test_p_values_are_corrected_for_the_registries_of_the_modality(registry):
    image = registry.mark(create_photo(0, (96, 96)), "bo")
    registries = Registries([create_image_registry(seed=1), registry, registry, create_audio_registry(seed=2)])
    result = registries.attribute(image)
    assert (get_names(result), result.others) == (["bo"], ())
    assert result.p_value / registry.attribute(image).p_value == pytest.approx(2)


def test_invalid_inputs_are_refused(registry, tmp_path):
    (text_path := tmp_path / "notes.txt").write_text("no media")
    with pytest.raises(ProvenanceError, match="at least one registry"):
        Registries([])
    with pytest.raises(ProvenanceError, match="batch of 2"):
        Registries([registry]).attribute([create_photo(0, (96, 96))] * 2)
    with pytest.raises(ProvenanceError, match="extension"):
        Registries([registry, create_audio_registry(seed=2)]).attribute(text_path)
