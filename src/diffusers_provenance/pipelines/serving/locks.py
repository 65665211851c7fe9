"""Serializes the calls of pipelines that share a component.

A copy of the scheduler for each call would not be enough: tokenizers, guiders, offloading hooks, LoRA scales, caches
and SDXL's autoencoder upcasting all keep state in the components.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

# By the id of a component. A lock exists only while a call holds or awaits it, so the id cannot be reused.
_LOCKS = WeakValueDictionary[int, Any]()
_TABLE_LOCK = threading.Lock()


@contextmanager
def lock_components(components: Iterable[object]) -> Iterator[None]:
    """Hold a reentrant lock on each component. All threads acquire them in the same order."""
    identities = sorted({id(component) for component in components if component is not None})
    with _TABLE_LOCK:
        locks = [_LOCKS.setdefault(identity, threading.RLock()) for identity in identities]
    with ExitStack() as stack:
        for lock in locks:
            stack.enter_context(lock)
        yield
