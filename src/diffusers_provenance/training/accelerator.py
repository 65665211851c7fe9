"""Creates a run's `Accelerator`, and refuses the launcher's settings that training does not support."""

import os
from datetime import timedelta
from pathlib import Path

from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.tracking import get_available_trackers
from accelerate.utils import parse_flag_from_env

from ..core import ProvenanceError, is_inside
from ..core.model_files import is_model_directory
from ..runtime import CPU, get_default_device
from .checkpoints import find_checkpoint, list_checkpoints
from .config import TrainerConfig
from .distributed import check_ranks_agree, propagate_errors
from .sharding import create_fsdp_plugin, is_fsdp_requested, list_unsupported_fsdp_settings

# By the environment variable that `accelerate launch` sets.
_UNSUPPORTED_PLUGINS = {"ACCELERATE_USE_DEEPSPEED": "DeepSpeed", "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM"}
_UNSUPPORTED_MESH_AXES = {
    "PARALLELISM_CONFIG_TP_SIZE": "tensor parallelism",
    "PARALLELISM_CONFIG_CP_SIZE": "context parallelism",
    "PARALLELISM_CONFIG_SP_SIZE": "sequence parallelism",
    "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": "hybrid sharding",
}


def create_accelerator(config: TrainerConfig, *result_names: str) -> Accelerator:
    """Join the process group, and refuse to overwrite a model, a run, or a file named in `result_names`."""
    # Accelerate would import these plugins, or ignore them on a CPU.
    _refuse_settings(_list_unsupported_settings(config))
    is_tracker_available = config.report_to in [None, "", "all", *map(str, get_available_trackers())]
    # The other checks come after this, since the other ranks would wait for one that failed before it joined them.
    accelerator = Accelerator(
        cpu=get_default_device() == CPU,  # otherwise each rank on a machine without a GPU would train alone
        mixed_precision=config.mixed_precision,
        fsdp_plugin=create_fsdp_plugin() if is_fsdp_requested() else None,
        log_with=config.report_to if is_tracker_available else None,
        project_dir=str(Path(config.output_dir) / config.logging_dir),
        # The other ranks wait while the main process decodes every file.
        kwargs_handlers=[InitProcessGroupKwargs(backend=None, timeout=timedelta(hours=12))],
    )
    _refuse_settings(["XLA"] if accelerator.distributed_type == DistributedType.XLA else [])
    with propagate_errors(accelerator):
        if accelerator.is_main_process:
            _check_output_directory(config, result_names)
        if not is_tracker_available:
            raise ProvenanceError(f"--report_to {config.report_to}: that tracker is unknown or not installed")
        if accelerator.mixed_precision == "fp16" and accelerator.device.type == "cpu":
            raise ProvenanceError("--mixed_precision fp16 needs a GPU; on a CPU use bf16 or no")
    launcher_settings = {"precision": accelerator.mixed_precision, "use of FSDP": is_fsdp_requested()}
    check_ranks_agree(accelerator, config.get_recipe() | launcher_settings)
    return accelerator


def _list_unsupported_settings(config: TrainerConfig) -> list[str]:
    names = [name for variable, name in _UNSUPPORTED_PLUGINS.items() if parse_flag_from_env(variable)]
    if parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        names += [name for variable, name in _UNSUPPORTED_MESH_AXES.items() if int(os.environ.get(variable, 1)) > 1]
    if (config.mixed_precision or os.environ.get("ACCELERATE_MIXED_PRECISION")) == "fp8":
        names.append("FP8")
    return names + list_unsupported_fsdp_settings() if is_fsdp_requested() else names


def _refuse_settings(names: list[str]) -> None:
    if names:
        remedy = "launch with one process, with --multi_gpu or with --use_fsdp"
        raise ProvenanceError(f"training does not support {' or '.join(names)}: {remedy}")


def _check_output_directory(config: TrainerConfig, result_names: tuple[str, ...]) -> None:
    if (output := Path(config.output_dir)).is_file():
        raise ProvenanceError(f"--output_dir {output} is a file")
    has_result = is_model_directory(output) or any((output / name).exists() for name in result_names)
    is_resumed = (checkpoint := find_checkpoint(config)) and is_inside(checkpoint, output)
    if (has_result or list_checkpoints(output)) and not (is_resumed or config.overwrite_output_dir):
        advice = "pass --resume_from_checkpoint latest or --overwrite_output_dir"
        raise ProvenanceError(f"{output} already has a model or a run: {advice}")
