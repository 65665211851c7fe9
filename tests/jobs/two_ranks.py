"""Runs commands under `accelerate launch`. Rank 1 has an empty directory, and is killed during the last command."""

import json
import os
import signal
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

from diffusers_provenance.cli import main, ranks

assert "accelerate" not in sys.modules  # a single process never needs it


def run_commands(commands):
    directory, rank, chunk_counts = Path.cwd(), os.environ["RANK"], []
    handle_chunk = ranks.handle_chunk

    def count_chunks(process, request):
        chunk_counts[-1] += 1
        if len(chunk_counts) == len(commands):
            while not (directory / "killed/ana/00.png").exists():  # the first chunk is rank 0's
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        return handle_chunk(process, request)

    ranks.handle_chunk = count_chunks
    os.chdir("empty" if rank == "1" else ".")
    for index, command in enumerate(commands):
        chunk_counts.append(0)
        with (directory / f"{index}-{rank}.out").open("w") as output, redirect_stdout(output):
            status = main(command)
        (directory / f"{index}-{rank}.json").write_text(json.dumps([status, chunk_counts[-1] > 0]))
        assert index > 2 or not {"datasets", "pyarrow"} & sys.modules.keys()  # plain files need neither


if __name__ == "__main__":
    run_commands(json.loads(sys.argv[1]))
