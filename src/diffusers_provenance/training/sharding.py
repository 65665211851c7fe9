"""Fully sharded data parallelism (FSDP), with the settings of `accelerate launch --use_fsdp`.

`Accelerator.prepare` would ignore FSDP on a CPU, round float timesteps to half precision, and shard the model in
place, after which the main process could no longer sample from it alone. So a copy is sharded here, always by FSDP2.
"""

import copy
import os

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import broadcast, parse_flag_from_env
from accelerate.utils.fsdp_utils import fsdp2_prepare_auto_wrap_policy
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ..core import ProvenanceError
from .distributed import propagate_errors

# Accelerate takes a strategy's name or its number.
_STRATEGY_NAMES = {"2": "SHARD_GRAD_OP", "3": "NO_SHARD", "4": "HYBRID_SHARD", "5": "HYBRID_SHARD_ZERO2"}
_UNSUPPORTED_STRATEGIES = {"NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2"}
_UNSUPPORTED_FLAGS = {
    "FSDP_OFFLOAD_PARAMS": "--fsdp_offload_params",
    "FSDP_ACTIVATION_CHECKPOINTING": "--fsdp_activation_checkpointing (the script has --gradient_checkpointing)",
}


def is_fsdp_requested() -> bool:
    """Return whether the launcher was configured for FSDP."""
    return bool(parse_flag_from_env("ACCELERATE_USE_FSDP"))


def _get_strategies() -> set[str]:
    values = [os.environ.get(name, "").upper() for name in ("FSDP_SHARDING_STRATEGY", "FSDP_RESHARD_AFTER_FORWARD")]
    return {_STRATEGY_NAMES.get(value, value) for value in values}


def list_unsupported_fsdp_settings() -> list[str]:
    """Return the names of the launcher's FSDP settings that `create_sharded_copy` does not implement."""
    names = [name for variable, name in _UNSUPPORTED_FLAGS.items() if parse_flag_from_env(variable)]
    names += ["--fsdp_ignored_modules"] if os.environ.get("FSDP_IGNORED_MODULES") else []
    return names + [f"FSDP's {strategy}" for strategy in sorted(_get_strategies() & _UNSUPPORTED_STRATEGIES)]


def create_fsdp_plugin() -> FullyShardedDataParallelPlugin:
    """Translate the launcher's settings, of either FSDP version, to FSDP2."""
    return FullyShardedDataParallelPlugin(
        fsdp_version=2,
        reshard_after_forward=not _get_strategies() & {"SHARD_GRAD_OP", "FALSE"},
        auto_wrap_policy=os.environ.get("FSDP_AUTO_WRAP_POLICY", "TRANSFORMER_BASED_WRAP"),
        state_dict_type="SHARDED_STATE_DICT",  # unused, since checkpoints have this package's format
        # With the launcher's default, Transformers would load a text encoder's weights on one rank of each node only.
        cpu_ram_efficient_loading=False,
    )


def create_sharded_copy(model: nn.Module, accelerator: Accelerator) -> nn.Module:
    """Return a copy of `model` whose parameters are sharded over the ranks' devices. `model` moves to the CPU.

    Raises:
        ProvenanceError: The launcher names a class to wrap that `model` does not contain.
    """
    plugin = create_fsdp_plugin()
    with propagate_errors(accelerator):
        try:
            plugin.set_auto_wrap_policy(model)
        except ValueError as error:
            raise ProvenanceError(f"--fsdp_transformer_layer_cls_to_wrap: {error}") from None
    # Unlike `to`, this leaves the parameters that a teacher shares on the device.
    model.load_state_dict({name: tensor.cpu() for name, tensor in model.state_dict().items()}, assign=True)
    aliases = {id(x): nn.Parameter(x.detach().contiguous(), x.requires_grad) for x in model.parameters()}
    sharded = copy.deepcopy(model, memo=aliases)
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    should_wrap = fsdp2_prepare_auto_wrap_policy(plugin, sharded)
    _, *submodules = sharded.modules()
    for module in reversed(submodules):  # children before their parents
        if should_wrap and type(module).forward is not nn.Module.forward and should_wrap(module):
            fully_shard(module, mesh=mesh, reshard_after_forward=plugin.reshard_after_forward)
    fully_shard(sharded, mesh=mesh)
    return sharded


def gather_tensor(tensor: Tensor) -> Tensor:
    """Return all of `tensor`. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def copy_from_main_process(target: Tensor, source: Tensor | None) -> None:
    """Set every rank's `target`, which may be sharded, to the main process's `source`. The others pass `None`."""
    full = torch.empty(target.shape, dtype=target.dtype, device=target.device)
    if source is not None:
        full.copy_(source)
    # Copying keeps the memory layout, which fused AdamW relies on.
    if isinstance(target, DTensor):
        target.copy_(distribute_tensor(full, target.device_mesh, target.placements))
    else:
        target.copy_(broadcast(full))
