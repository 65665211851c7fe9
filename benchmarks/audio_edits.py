"""Measures attribution after changes of tempo and pitch, cuts, reverberation and a voice-over.

python benchmarks/audio_edits.py MUSIC_DIRECTORY SPEECH_DIRECTORY

It needs `ffmpeg` with the `rubberband` filter. Up to half a second is cut from the start of each clip, at a random
sample. A span is correct if it is the concept's only one, and both ends are within 1 s of the edited clip's.
"""

import argparse
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.random import Generator
from tools import SAMPLING_RATE, create_registry, load_inputs

from diffusers_provenance import Registry
from diffusers_provenance.evaluation.attacks import audio as attacks
from diffusers_provenance.evaluation.audio_quality import compute_audio_distortion
from diffusers_provenance.media.audio.reading import AudioStream, Samples

type Edit = Callable[[AudioStream, Generator], AudioStream]

VOICE_OVER = "18 dB under a voice"


def create_stream(samples: Samples) -> AudioStream:
    return AudioStream.from_samples(np.atleast_2d(samples).astype(np.float32), SAMPLING_RATE)


def draw_factor(rng: Generator) -> float:
    return float(1.25 ** rng.uniform(-1, 1))


def run_rubberband(audio: AudioStream, rng: Generator, tempo: float = 1.0) -> AudioStream:
    """Shift the pitch by half a semitone to two, in either direction."""
    pitch = 2 ** (rng.choice([-1, 1]) * rng.uniform(0.5, 2) / 12)
    command = f"ffmpeg -v error -f f32le -ar {audio.rate} -i - -af rubberband=pitch={pitch}:tempo={tempo} -f f32le -"
    output = subprocess.run(command.split(), input=audio.read_all().tobytes(), capture_output=True, check=True)
    return create_stream(np.frombuffer(output.stdout, np.float32))


def split_seconds(audio: AudioStream) -> list[Samples]:
    samples = audio.read_all()[0]
    return np.split(samples, range(audio.rate, len(samples), audio.rate))


def shuffle_seconds(audio: AudioStream, rng: Generator) -> AudioStream:
    parts = split_seconds(audio)
    return create_stream(np.concatenate([parts[index] for index in rng.permutation(len(parts))]))


def create_edits(voices: list[AudioStream]) -> dict[str, Edit]:
    """Return the edits by name. `voices` are unwatermarked recordings of speech."""

    def insert_speech(audio: AudioStream, rng: Generator) -> AudioStream:
        voice, parts = voices[rng.integers(len(voices))].read_all()[0], []
        for part in split_seconds(audio):
            parts += [part, voice[rng.integers(len(voice)) :][: int(rng.uniform(0.02, 0.3) * audio.rate)]]
        return create_stream(np.concatenate(parts))

    def add_voice(audio: AudioStream, rng: Generator) -> AudioStream:
        music = audio.read_all()[0]
        voice = np.resize(voices[rng.integers(len(voices))].read_all()[0], len(music))
        mix = voice / voice.std() + music / music.std() * 10 ** (-18 / 20)
        return create_stream(0.9 * mix / np.abs(mix).max())

    return {
        "tempo, 0.8 to 1.25": lambda audio, rng: attacks.change_tempo(audio, draw_factor(rng)),
        "speed, 0.8 to 1.25": lambda audio, rng: attacks.change_speed(audio, draw_factor(rng)),
        "pitch, up to 2 semitones": run_rubberband,
        "tempo and pitch, independently": lambda audio, rng: run_rubberband(audio, rng, draw_factor(rng)),
        "a reverberant room": lambda audio, _: attacks.add_reverberation(audio),
        VOICE_OVER: add_voice,
        "20 to 300 ms removed every second": lambda audio, _: attacks.cut_every_second(audio),
        "20 to 300 ms of speech inserted every second": insert_speech,
        "pieces of 1 s in a random order": shuffle_seconds,
        "tempo 1.25, and a cut every second": lambda x, _: attacks.cut_every_second(attacks.change_tempo(x, 1.25)),
    }


def iter_rows(
    registry: Registry, clips: list[AudioStream], edits: dict[str, Edit], trial_count: int, seed: int
) -> Iterator[list[object]]:
    """Yield the median distortion, and each edit's counts. Each trial marks a clip with a concept of its own."""
    if not edits:
        return
    originals = [clips[index % len(clips)] for index in range(trial_count)]
    marked = [create_stream(registry.mark(clip, f"c{index}")) for index, clip in enumerate(originals)]
    distortions = list(map(compute_audio_distortion, originals, marked, strict=True))
    for name in distortions[0]:
        yield [f"{name}, median", f"{np.median([distortion[name] for distortion in distortions]):.2f} dB", "", ""]
    for name, edit in edits.items():
        rng, correct_count, located_count, wrong_count = np.random.default_rng(seed), 0, 0, 0
        for index, clip in enumerate(marked):
            edited = edit(create_stream(clip.read_all()[:, rng.integers(clip.rate // 2) :]), rng)
            spans = {match.name: match.spans for match in registry.attribute(edited).concepts}
            actual, expected = spans.pop(f"c{index}", None), (0, edited.read_all().shape[1] / edited.rate)
            correct_count += actual is not None
            located_count += actual is not None and len(actual) == 1 and np.allclose(actual[0], expected, 0, 1)
            wrong_count += len(spans)
        yield [name, f"{correct_count} of {trial_count}", located_count, wrong_count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("music", type=Path)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--trials", type=int, default=80, help="per directory and edit, at most 1,000")
    parser.add_argument("--only", default="", help="runs the edits whose names contain this text")
    parser.add_argument("--seed", type=int, default=0, help="determines the key and the edits")
    arguments = parser.parse_args()
    registry = create_registry("audio", 1000, arguments.seed)
    music, speech = (load_inputs(path, "audio", arguments.trials) for path in (arguments.music, arguments.speech))
    edits = {name: edit for name, edit in create_edits(speech).items() if arguments.only in name}
    speech_edits = {name: edit for name, edit in edits.items() if name != VOICE_OVER}
    print("| Data | Edit | Attributed | Span correct | Wrong concepts |\n|---|---|---|---|---|")
    for name, clips, selected in (("music", music, edits), ("speech", speech, speech_edits)):
        for cells in iter_rows(registry, clips, selected, arguments.trials, arguments.seed):
            print("|", " | ".join(map(str, [name, *cells])), "|", flush=True)


if __name__ == "__main__":
    main()
