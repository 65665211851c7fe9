"""Requests from rank 0 to the other ranks of `accelerate launch`. Only JSON and bytes are sent, never a pickle."""

import json
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import accumulate, pairwise
from queue import SimpleQueue
from typing import Any, NamedTuple, Self

import torch
lazy from accelerate import PartialState
lazy from accelerate.utils import parse_flag_from_env

from ..core import ProvenanceError
from ..runtime import CPU

# A rank may take any time for a chunk. The death of its process closes its socket, which is detected at once.
_TIMEOUT = timedelta(days=365)
_CHANNELS_PER_RANK = 2  # a rank receives one request while it computes another
_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


class RankFailed(ProvenanceError):
    """Another rank has died, or has failed for a reason other than invalid arguments."""

    exit_status = 1


class Message(NamedTuple):
    """A request or a reply."""

    header: dict[str, Any]
    blobs: Sequence[bytes] = ()


@dataclass(eq=False)
class Channel:
    """A connection to the rank `peer` of the Gloo process group `group`, for one thread at a time."""

    group: Any
    peer: int
    tag: int

    def send_message(self, message: Message) -> None:
        """Block until the peer has received `message`."""
        header = json.dumps([message.header, list(map(len, message.blobs))]).encode()
        body = bytearray().join([header, *message.blobs])
        self._transfer(self.group.send, torch.tensor([len(header), len(body)], device="cpu"))
        self._transfer(self.group.send, torch.frombuffer(body, dtype=torch.uint8))

    def receive_message(self) -> Message:
        """Block until the peer sends a message."""
        self._transfer(self.group.recv, sizes := torch.zeros(2, dtype=torch.int64, device="cpu"))
        header_size, body_size = sizes.tolist()
        self._transfer(self.group.recv, torch.frombuffer(body := bytearray(body_size), dtype=torch.uint8))
        header, blob_sizes = json.loads(body[:header_size])
        bounds = pairwise(accumulate(blob_sizes, initial=header_size))
        return Message(header, [bytes(memoryview(body)[start:end]) for start, end in bounds])

    def send_request(self, request: Message) -> Message:
        """Return the peer's reply. If the peer's handler raised, this raises too."""
        self.send_message(request)
        if failure := (reply := self.receive_message()).header.get("failure"):
            error_type = ProvenanceError if reply.header["is_usage_error"] else RankFailed
            raise error_type(f"rank {self.peer} failed: {failure}")
        return reply

    def _transfer(self, operation: Callable[..., Any], tensor: torch.Tensor) -> None:
        try:
            operation([tensor], self.peer, self.tag).wait()
        except RuntimeError:
            raise RankFailed(f"the connection to rank {self.peer} was lost; run the command again to resume") from None


@dataclass(frozen=True)
class Cluster:
    """This process's connections: from rank 0 to every other rank, or from another rank to rank 0.

    Attributes:
        rank: This process's rank.
        channels: Empty for a single process.
        device: The device that the launcher assigned to this rank, if there is a launcher.
    """

    rank: int = 0
    channels: Sequence[Channel] = field(default_factory=list)
    device: torch.device | None = None

    @classmethod
    def from_group(cls, group: Any, device: torch.device | None = None) -> Self:
        """Connect the ranks of a Gloo process group."""
        peers = [0] if group.rank() else range(1, group.size())
        channels = [Channel(group, peer, tag) for tag in range(_CHANNELS_PER_RANK) for peer in peers]
        return cls(group.rank(), channels, device)

    def broadcast_request(self, request: Message) -> None:
        """Have every other rank handle `request`."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda channel: channel.send_request(request), (x for x in self.channels if x.tag == 0)))

    def stop_workers(self, status: int) -> None:
        """Make `serve_requests` return `status` on every rank that is alive."""
        for channel in self.channels:
            with suppress(RankFailed):
                channel.send_request(Message({"exit_status": status}))

    def serve_requests(self, handle_request: Callable[[Message], Message]) -> int:
        """Answer rank 0's requests, one at a time, and return the status with which it stops this rank."""
        lock, statuses = threading.Lock(), SimpleQueue[int | Exception]()

        def compute_reply(request: Message) -> Message:
            try:
                with lock, torch.accelerator.device_index(self.device.index if self.device else None):
                    return handle_request(request)
            except Exception as error:
                is_usage_error = isinstance(error, ProvenanceError)
                return Message({"failure": str(error) or type(error).__name__, "is_usage_error": is_usage_error})

        def serve_channel(channel: Channel) -> None:
            try:
                while "exit_status" not in (request := channel.receive_message()).header:
                    channel.send_message(compute_reply(request))
                with suppress(RankFailed):
                    channel.send_message(Message({}))
                statuses.put(request.header["exit_status"])
            except Exception as error:
                statuses.put(error)

        # The main thread stays free to handle signals, which a blocked Gloo call would delay.
        for channel in self.channels:
            threading.Thread(target=serve_channel, args=(channel,), daemon=True).start()
        status = 0
        for _ in self.channels:
            if isinstance(result := statuses.get(), Exception):
                raise result
            status = result
        return status


def join_cluster() -> Cluster:
    """Connect to the other ranks, if a launcher has started any. Accelerate is imported only then."""
    world_sizes = (os.environ.get(name, "") for name in _WORLD_SIZE_VARIABLES)
    if "MASTER_ADDR" not in os.environ or not any(size.isdecimal() and int(size) > 1 for size in world_sizes):
        return Cluster()
    has_gpu = torch.cuda.is_available() and "LOCAL_RANK" in os.environ and not parse_flag_from_env("ACCELERATE_USE_CPU")
    state = PartialState(cpu=not has_gpu, backend="gloo")
    group = torch.distributed.new_group(backend="gloo", timeout=_TIMEOUT)
    return Cluster.from_group(group, state.device if has_gpu else CPU)
