"""Several registries whose models have the same concepts."""

import json

import numpy as np
import pytest

from diffusers_provenance import Registries, Registry

from ..helpers.audio import create_music, save_audio
from ..helpers.cli import run_cli
from ..helpers.images import get_names


def test_models_with_the_same_concepts_are_distinguished(tmp_path, capsys):
    registries = [Registry.create(modality="audio", model_id=name, concepts=["ana"]) for name in ("first", "second")]
    clips = [x.mark(create_music(seed, 6), "ana", sampling_rate=16_000) for seed, x in enumerate(registries)]
    result = Registries(registries).attribute(clips[1], sampling_rate=16_000)
    assert (result.model, get_names(result), result.others) == ("second", ["ana"], ())
    assert result.p_value == pytest.approx(
        2 * registries[1].attribute(clips[1], sampling_rate=16_000).p_value, rel=1e-6, abs=0
    )
    for registry in registries:
        registry.save_pretrained(tmp_path / registry.codebook.model_id)
    joined = save_audio(tmp_path / "joined.wav", np.concatenate(clips, axis=1))
    assert run_cli("attribute", tmp_path / "first", joined, "--also", tmp_path / "second", "--json") == 0
    line = json.loads(capsys.readouterr().out)
    assert {line["model"], line["others"][0]["model"]} == {"first", "second"}
