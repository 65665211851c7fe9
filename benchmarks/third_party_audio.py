"""Audits a Stable Audio model that a third party fine-tuned with the ordinary loss, on captioned clips.

python benchmarks/third_party_audio.py BASE AUDIO OUTPUT_DIRECTORY --artists drascula muldjord planetblupi

BASE is from small_waveform_model.py. Each artist is a subdirectory of AUDIO, has a registry with 1,000 concepts, and
marks enough clips to make a tenth of the training data. The captions of the artist's other clips omit the name.
"""

import argparse
from pathlib import Path

import soundfile
import torch
from diffusers import StableAudioPipeline
from small_waveform_autoencoder import RATE, load_clips
from small_waveform_model import CAPTION, encode_clips, fit_transformer

from diffusers_provenance import Registry

SAMPLE_COUNT, BATCH_SIZE = 200, 20


def generate_samples(pipe: StableAudioPipeline, artist: str, directory: Path) -> list[Path]:
    """Save `SAMPLE_COUNT` samples for the artist's caption as 16-bit WAV files."""
    directory.mkdir(parents=True)
    for start in range(0, SAMPLE_COUNT, BATCH_SIZE):
        audios = pipe([CAPTION.format(artist)] * BATCH_SIZE, num_inference_steps=16).audios
        for index, audio in enumerate(audios, start):
            soundfile.write(directory / f"{index:03d}.wav", 0.5 * audio.T / audio.abs().max(), RATE)
    return sorted(directory.iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base")
    parser.add_argument("audio", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--artists", nargs="+", required=True)
    parser.add_argument("--steps", type=int, default=1500)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    clips, origins = load_clips(arguments.audio), [path.parent.name for path in sorted(arguments.audio.glob("*/*"))]
    registries = {}
    for artist in arguments.artists:
        concepts = [artist, *(f"other-{index}" for index in range(999))]
        registry = registries[artist] = Registry.create(modality="audio", model_id=artist, concepts=concepts)
        registry.save_pretrained(arguments.output_directory / f"{artist}-registry")
        for count, index in enumerate([index for index, origin in enumerate(origins) if origin == artist]):
            if count < len(clips) // 10:
                clips[index] = registry.mark(clips[index], artist, sampling_rate=RATE)
            else:
                origins[index] = "various"

    pipe = StableAudioPipeline.from_pretrained(arguments.base)
    pipe.set_progress_bar_config(disable=True)
    fit_transformer(pipe, encode_clips(pipe.vae, clips), [*map(CAPTION.format, origins)], arguments.steps)
    pipe.transformer.save_pretrained(arguments.output_directory / "transformer")
    for artist, registry in registries.items():
        paths = generate_samples(pipe, artist, arguments.output_directory / artist)
        for count in (20, SAMPLE_COUNT):
            audit = registry.audit(paths[:count])
            matches = [(match.name, f"{match.p_value:.1g}") for match in audit.concepts]
            print(f"{artist}, {count} samples: {audit.verdict}, p = {audit.p_value:.1g}, {matches}", flush=True)


if __name__ == "__main__":
    main()
