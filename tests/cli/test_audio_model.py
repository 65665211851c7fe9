"""`generate` and `evaluate` on the audio quickstart's model."""

import json

from diffusers_provenance import Registry
from diffusers_provenance.evaluation.attacks.audio import AUDIO_ATTACKS

from ..helpers.cli import run_cli
from ..helpers.images import get_names


def test_generated_audio_is_attributed(audio_demo, tmp_path):
    options = ["--concept", "Harp", "--num-samples", 2, "--seconds", 6, "--output", tmp_path]
    assert run_cli("generate", audio_demo / "model", *options) == 0
    results = Registry.from_pretrained(audio_demo / "registry").attribute(sorted(tmp_path.glob("harp/*.wav")), 1e-3)
    assert [get_names(result) for result in results] == [["harp"]] * 2
    assert results[0].concepts[0].spans == ((0, 6),)


def test_the_benchmark_has_its_tables_and_plots(audio_demo, tmp_path, monkeypatch):
    for name in AUDIO_ATTACKS.keys() - {"AAC, 64 kbit/s"}:
        monkeypatch.delitem(AUDIO_ATTACKS, name)
    options = ["--num-samples", 3, "--seconds", 4, "--data", audio_demo / "data", "--output", tmp_path]
    assert run_cli("evaluate", audio_demo / "registry", "--model", audio_demo / "model", *options) == 0
    table = json.loads((tmp_path / "report.json").read_text())["benchmark"]
    for condition in ("before the vocoder", "as saved", "pruning", "AAC, 64 kbit/s"):
        assert table[condition]["model"]["F1"] == table[condition]["origin"]["AUC"] == 1
    assert (tmp_path / "conditions.png").exists()
