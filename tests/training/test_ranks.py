"""Two real gloo ranks in separate directories, with and without FSDP, against one rank. One launch runs every case."""

import json
import os
import shutil
import socket
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from diffusers_provenance import Registry
from diffusers_provenance.quickstart.synthetic_audio import write_synthetic_audio
from diffusers_provenance.training import optimization
from diffusers_provenance.training.promark import main

from ..helpers.audio_models import create_stock_audio_pipeline
from ..helpers.latent_models import create_invertible_vae
from ..helpers.training import USAGE_ERROR, assert_fails, format_flags

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format1"
MARKED_FILES = {"learned-registry": ("learned.png", "cy"), "dualmark-registry": ("dualmark.mp3", "harp")}
AVERAGING_FACTOR = 1  # so that the moving average differs from the weights in a short run
# A large epsilon keeps Adam from amplifying rounding errors, and from hiding a gradient of the wrong scale.
SHARED_OPTIONS = {"adam_epsilon": 1e-2, "learning_rate": 1e-2, "lr_warmup_steps": 0, "max_train_steps": 2}
SHARED_OPTIONS |= {"train_batch_size": 1, "gradient_accumulation_steps": 2, "checkpointing_steps": 1}
# A GPU sums in no fixed order, and convolves with fewer bits.
TOLERANCE = 1e-4 if torch.cuda.is_available() else 1e-5


def plan_runs(directory, base_dir, image_directory, sdxl_options):
    """Return each run's script, whether it uses FSDP, and its options. Relative paths are in the rank's directory."""
    create_stock_audio_pipeline("audioldm").save_pretrained(directory / "audioldm")
    write_synthetic_audio(directory / "clips", 1, 2)
    create_invertible_vae().save_pretrained(directory / "vae")
    np.save(directory / "points.npy", np.random.default_rng(0).dirichlet([2, 3, 4], 40))

    base = {"pretrained_model_name_or_path": base_dir}
    pixels = base | {"train_data_dir": image_directory, "concepts": "hills,towers", "mark_strength": 1}
    pixels |= {"registry": "keys", "num_validation_images": 1, "num_inference_steps": 1, "quality_model": "none"}
    lora = {"use_lora": True, "rank": 2}
    probed = pixels | lora | {"conditioning": "none"}
    sdxl = pixels | lora | sdxl_options | {"concepts": None, "registry": None, "max_train_steps": 2}
    audio = {"pretrained_model_name_or_path": directory / "audioldm", "train_data_dir": directory / "clips"}
    audio |= {"concepts": "harp", "unmarked": True, "num_validation_samples": 1, "num_inference_steps": 1}
    dual = base | {"train_data": image_directory, "constraint": "watermark", "concept": "ana", "num_samples": 1}
    table = {"train_data": directory / "points.npy", "constraint": "simplex", "num_samples": 20, "width": 8}
    codec = {"vae": directory / "vae", "train_data_dir": image_directory, "resolution": 64, "num_validation_images": 1}
    return {
        "different data": ("promark", False, pixels | {"train_data_dir": "shard", "concept": "ana", "concepts": None}),
        "file": ("promark", False, pixels),
        "failed write": ("promark", True, pixels | {"registry": "file/keys", "unmarked": True}),
        "pixels": ("promark", False, pixels),
        "pixels resumed": ("promark", True, pixels | {"resume_from_checkpoint": "pixels/checkpoint-1"}),
        "probed": ("promark", True, probed),
        "probed resumed": ("promark", False, probed | {"resume_from_checkpoint": "probed/checkpoint-1"}),
        "sdxl": ("promark", True, sdxl | {"gradient_checkpointing": True}),
        "audio": ("dualmark", True, audio),
        "dual": ("mirror", True, dual | {"registry": "dual-keys"}),
        "table": ("mirror", False, table),
        "table with FSDP": ("mirror", True, table),
        "codec": ("codec", True, codec),
    }


@pytest.fixture(scope="module")
def launch(tmp_path_factory, base_dir, image_directory, sdxl_options):
    directory = tmp_path_factory.mktemp("ranks")
    for rank, concept in enumerate(["hills", "towers"]):
        shutil.copytree(image_directory / concept, directory / f"rank{rank}" / "shard")
    (directory / "rank0" / "file").touch()
    runs = plan_runs(directory, base_dir, image_directory, sdxl_options)
    commands = {
        name: (method, use_fsdp, format_flags(**SHARED_OPTIONS | options, output_dir=name))
        for name, (method, use_fsdp, options) in runs.items()
    }
    registries = {str(FORMAT_1 / name): str(FORMAT_1 / file) for name, (file, _) in MARKED_FILES.items()}
    plan = {"runs": commands, "registries": registries, "averaging_factor": AVERAGING_FACTOR}
    (directory / "plan.json").write_text(json.dumps(plan))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    flags = f"--use_fsdp --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}".split()
    script = [Path(__file__).with_name("two_ranks.py"), directory / "plan.json"]
    command = [sys.executable, "-m", "accelerate.commands.launch", *flags, *script]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr
    results = [json.loads((directory / f"results{rank}.json").read_text()) for rank in range(2)]
    output = process.stdout + process.stderr + json.dumps(results)
    return SimpleNamespace(directory=directory, runs=runs, results=results, output=output)


def load_saved_tensors(directory):
    """Return the tensors of the saved result and of the last checkpoint, which has the optimizer and the average."""
    files = [file for file in directory.rglob("*.safetensors") if file.parent.name != "checkpoint-1"]
    assert len(files) > 1
    return {(file.parent.relative_to(directory), name): x for file in files for name, x in load_file(file).items()}


@pytest.mark.parametrize("name", ["pixels", "probed", "sdxl", "audio", "dual", "codec"])
def test_two_ranks_and_their_resumption_match_one_rank(launch, name, monkeypatch):
    monkeypatch.chdir(launch.directory / "rank0")
    monkeypatch.setattr(optimization, "_AVERAGING_FACTOR", AVERAGING_FACTOR)
    method, _, options = launch.runs[name]
    options = SHARED_OPTIONS | options | {"train_batch_size": 4, "gradient_accumulation_steps": 1}
    script = import_module(f"diffusers_provenance.training.{method}")
    status = script.main(format_flags(**options, output_dir=f"one rank/{name}"))
    expected = load_saved_tensors(Path("one rank", name))
    first, last = (load_file(f"{name}/checkpoint-{step}/state.safetensors") for step in (1, 2))
    assert max((last[key] - first[key]).abs().max() for key in last if key.startswith("weight/")) > 10 * TOLERANCE
    for run_name in launch.runs.keys() & {name, f"{name} resumed"}:
        assert [results[run_name]["status"] for results in launch.results] == [status, 0], launch.output
        torch.testing.assert_close(load_saved_tensors(Path(run_name)), expected, rtol=0, atol=TOLERANCE)


def test_a_table_has_the_same_model_with_fsdp(launch):
    actual, expected = (load_saved_tensors(launch.directory / "rank0" / name) for name in ("table with FSDP", "table"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE)


def test_fsdp_shards_the_weights_and_validates_all_of_them_on_the_main_process(launch):
    main_results, other_results = launch.results
    for name, local_size in [("extended", 6), ("extended with FSDP", 3)]:
        assert [list(results[name]["validated"]) for results in launch.results] == [["2", "4", "8"], []]
        assert main_results[name]["local_sizes"] == other_results[name]["local_sizes"] == [local_size]
        assert main_results[name]["step_count"] == other_results[name]["step_count"] == 8
        assert main_results[name]["validated"]["8"] == main_results[name]["weights"] == other_results[name]["weights"]
    for step, expected in main_results["extended"]["validated"].items():
        assert main_results["extended with FSDP"]["validated"][step] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("different data", 2, "the ranks differ in their data contents"),
        ("file", 2, "rank 0 failed: --output_dir file is a file"),
        ("failed write", 1, "rank 0 failed: cannot write file/keys"),
    ],
)
def test_an_error_ends_every_rank(launch, name, status, message):
    assert [results[name]["status"] for results in launch.results] == [status, status]
    assert message in launch.results[1][name]["stderr"]


def test_the_key_reaches_the_other_rank_in_memory_only(launch):
    for name, (_, concept) in MARKED_FILES.items():
        main_result, other_result = (results[str(FORMAT_1 / name)] for results in launch.results)
        assert other_result == main_result | {"concepts": [concept]}
    assert [path.name for path in (launch.directory / "rank1").iterdir()] == ["shard"]
    key = json.loads((secret_file := launch.directory / "rank0/keys/secret.json").read_text())["key"]
    assert key not in launch.output
    files = filter(Path.is_file, launch.directory.rglob("*"))
    assert [file for file in files if key.encode() in file.read_bytes()] == [secret_file]
    assert Registry.from_pretrained(launch.directory / "rank0/dual-keys").codebook.names == ["ana"]


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ("ACCELERATE_USE_DEEPSPEED=true", "DeepSpeed"),
        ("ACCELERATE_USE_MEGATRON_LM=true", "Megatron-LM"),
        ("ACCELERATE_MIXED_PRECISION=fp8", "FP8"),
        ("ACCELERATE_USE_PARALLELISM_CONFIG=true PARALLELISM_CONFIG_TP_SIZE=2", "tensor parallelism"),
        ("ACCELERATE_USE_PARALLELISM_CONFIG=true PARALLELISM_CONFIG_CP_SIZE=2", "context parallelism"),
        ("ACCELERATE_USE_PARALLELISM_CONFIG=true PARALLELISM_CONFIG_SP_SIZE=2", "sequence parallelism"),
        ("ACCELERATE_USE_FSDP=true FSDP_SHARDING_STRATEGY=4", "FSDP's HYBRID_SHARD"),
        ("ACCELERATE_USE_FSDP=true FSDP_OFFLOAD_PARAMS=true", "--fsdp_offload_params"),
    ],
)
def test_an_unsupported_plugin_is_refused_by_name_before_any_work(flags, variables, name, monkeypatch, tmp_path):
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))
    assert_fails(main, flags(pretrained_model_name_or_path="missing"), USAGE_ERROR, f"does not support {name}")
    assert not (tmp_path / "model").exists()
