"""Adapts `invisible-watermark` to PIL images.

As a script, it serves RivaGAN over standard input and output, because ONNX Runtime may need an older Python.
"""

import argparse
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

EmbedAndDetect = tuple[Callable[[Any], Any], Callable[[Any], bool]]


def _swap_red_and_blue(image: Any) -> np.ndarray:
    return np.ascontiguousarray(np.asarray(image)[..., ::-1])


def load_method(method: str) -> EmbedAndDetect:
    """Load a method in this process. The peer has no detection test, so a detection must recover all 32 bits."""
    from imwatermark import WatermarkDecoder, WatermarkEncoder

    bits = np.random.default_rng(0).integers(0, 2, 32).tolist()
    encoder, decoder = WatermarkEncoder(), WatermarkDecoder("bits", 32)
    encoder.set_watermark("bits", bits)
    if method == "rivaGan":
        encoder.loadModel()
    # The peer's channel order is BGR.
    return (
        lambda image: Image.fromarray(_swap_red_and_blue(encoder.encode(_swap_red_and_blue(image), method))),
        lambda image: [int(bit) for bit in decoder.decode(_swap_red_and_blue(image), method)] == bits,
    )


def start_rivagan_server() -> EmbedAndDetect:
    """Run RivaGAN in a child process. The pipe adds milliseconds to a call of about a second."""
    command = [os.environ["RIVAGAN_PYTHON"], "-I", __file__]
    child: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call_server(function_index: int, image: Image.Image) -> Any:
        pickle.dump((function_index, image), child.stdin)
        child.stdin.flush()
        return pickle.load(child.stdout)

    if not child.stdout.read(1):
        sys.exit("RivaGAN did not start: set RIVAGAN_PYTHON to a Python with invisible-watermark and onnxruntime")
    return partial(call_server, 0), partial(call_server, 1)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    functions, responses = load_method("rivaGan"), sys.stdout.buffer
    requests: Any = sys.stdin.buffer
    responses.write(b"\n")  # signals readiness
    responses.flush()
    while requests.peek(1):
        function_index, image = pickle.load(requests)
        pickle.dump(functions[function_index](image), responses)
        responses.flush()


if __name__ == "__main__":
    main()
