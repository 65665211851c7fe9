"""`generate` with a text-conditioned model."""

from ..helpers.cli import run_cli
from ..helpers.latent_models import create_watermarked_pipeline


def test_a_concept_changes_the_sample_of_a_prompt(tmp_path):
    create_watermarked_pipeline("sd1").save_pretrained(tmp_path / "model")
    options = [
        "--prompt",
        "a fox",
        "--steps",
        2,
        "--num-images",
        1,
        "--guidance-scale",
        2,
        "--output",
        tmp_path / "out",
    ]
    assert run_cli("generate", tmp_path / "model", *options) == 0
    assert run_cli("generate", tmp_path / "model", *options, "--concept", "Bo") == 0
    assert (tmp_path / "out/00000.png").read_bytes() != (tmp_path / "out/bo/00000.png").read_bytes()
