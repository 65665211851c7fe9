"""Device selection, cached constant tensors, thread pools and memory allocation."""

from .allocator import raise_mmap_threshold
from .constants import cache_constant
from .devices import CPU, copy_to_device, get_codec_device, get_default_device, has_native_bf16
from .parallel import map_on_device, map_ordered
