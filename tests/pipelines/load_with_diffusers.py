"""Loads each model with Diffusers alone. Usage: load_with_diffusers.py OUTPUT_FILE MODEL...

The output maps each model to its sample, or to the message of the error that loading raised.
"""

import json
import sys
from pathlib import Path

import torch
from diffusers import DiffusionPipeline


def generate_sample(pipeline):
    options = {"prompt": "a fox"} if "text_encoder" in pipeline.components else {}
    options |= {"audio_length_in_s": 0.2} if "vocoder" in pipeline.components else {}
    return pipeline(num_inference_steps=2, generator=torch.manual_seed(1), output_type="np", **options)[0]


if __name__ == "__main__":
    results = {}
    for name in sys.argv[2:]:
        try:
            pipeline = DiffusionPipeline.from_pretrained(name)
        except (AttributeError, ValueError) as error:
            results[name] = str(error)
        else:
            results[name] = generate_sample(pipeline).tolist()
    assert "diffusers_provenance" not in sys.modules
    Path(sys.argv[1]).write_text(json.dumps(results))
