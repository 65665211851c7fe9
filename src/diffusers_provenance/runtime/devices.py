"""Device selection and device capabilities."""

import multiprocessing

import torch

CPU = torch.device("cpu")


def get_default_device() -> torch.device:
    """Return the available accelerator, or else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or CPU


def get_codec_device() -> torch.device:
    """Return the current CUDA device, or else the CPU.

    Other accelerators are not thread-safe. A data loader's worker gets the CPU, since a forked process cannot use CUDA.
    """
    if multiprocessing.parent_process() or not torch.cuda.is_available():
        return CPU
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` on `device`. Unlike `Tensor.to`, an upload does not wait for a CUDA device's queued work."""
    is_upload = tensor.is_cpu and device.type == "cuda"
    return tensor.pin_memory().to(device, non_blocking=True) if is_upload else tensor.to(device)


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulated bfloat16 is much slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
