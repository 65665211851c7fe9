"""The training scripts' flags, and the checks that precede a run."""

from dataclasses import fields

import pytest

from diffusers_provenance import ProvenanceError
from diffusers_provenance.core import extras
from diffusers_provenance.media.dataset import loading
from diffusers_provenance.training import codec, dualmark, mirror, promark
from diffusers_provenance.training.arguments import build_parser, parse_arguments

from ..helpers.training import USAGE_ERROR, assert_fails, format_flags

FINETUNING_OPTIONS = {"pretrained_model_name_or_path": "missing", "dataset_name": "data", "output_dir": "model"}
REQUIRED_OPTIONS = {
    promark.ProMarkConfig: FINETUNING_OPTIONS,
    dualmark.DualMarkConfig: FINETUNING_OPTIONS,
    mirror.MirrorConfig: {"train_data": "table.csv", "constraint": "simplex", "output_dir": "model"},
    codec.CodecConfig: {"vae": "missing", "train_data_dir": "data", "output_dir": "model"},
}


@pytest.mark.parametrize(("config_class", "options"), REQUIRED_OPTIONS.items())
def test_the_flags_have_the_fields_defaults_and_booleans_can_be_negated(config_class, options):
    arguments, help_text = format_flags(**options), build_parser(config_class).format_help()
    assert parse_arguments(config_class, arguments) == config_class(**options)
    assert all(f"--{item.name}" in help_text for item in fields(config_class))
    for name in ("use_ema", "hub_private"):
        assert getattr(parse_arguments(config_class, [*arguments, f"--{name}"]), name) is True
        assert getattr(parse_arguments(config_class, [*arguments, f"--{name}", f"--no-{name}"]), name) is False


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output_dir": None}, "required: --output_dir"),
        ({"unknown": 1}, "unrecognized arguments"),
        ({"recipe": "other"}, "invalid choice"),
        ({"learning_rate": "nan"}, "--learning_rate must be at least 0, got nan"),
        ({"withheld": 2}, "--withheld must be at most 1, got 2"),
        ({"max_train_steps": 1, "num_train_epochs": 1}, "not both"),
        ({"registry": "model/registry"}, "keep each outside the other"),
    ],
)
def test_an_invalid_command_line_is_a_usage_error(changes, message, capsys):
    with pytest.raises(SystemExit, match=str(USAGE_ERROR)):
        promark.main(format_flags(**FINETUNING_OPTIONS | changes))
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["recipe", "mixed_precision"])
def test_a_config_checks_its_choices(name):
    with pytest.raises(ProvenanceError, match=f"--{name} must be one of .*, got 'other'"):
        promark.ProMarkConfig(**FINETUNING_OPTIONS, **{name: "other"})


def test_the_train_extra_is_required_first_and_only_where_it_is_used(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in (extras, loading):
        monkeypatch.setattr(module, "find_spec", lambda _: None)
    for main, config_class, module_name in [
        (promark.main, promark.ProMarkConfig, "datasets"),
        (dualmark.main, dualmark.DualMarkConfig, "matplotlib"),
        (mirror.main, mirror.MirrorConfig, "matplotlib"),
    ]:
        assert_fails(main, format_flags(**REQUIRED_OPTIONS[config_class]), USAGE_ERROR, f"'train' extra.*{module_name}")
    assert promark.main(flags(unmarked=True, max_train_steps=1)) == 0
