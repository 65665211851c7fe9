"""DualMark's pipeline. Sampling is unchanged, because the watermarks are in the denoiser's weights."""

import math
from typing import override

from ..core import ProvenanceError
from .adapters import AdapterPipeline
from .families import AUDIO


class DualMarkAudioPipeline(AdapterPipeline):
    """A text-to-audio pipeline whose weights embed the model's and a concept's watermark in every sample (DualMark).

    Create it with `from_pretrained` or `from_pipe`, which return the subclass for the model's family. For Stable Audio,
    ACE-Step and AudioLDM 2 that is also a subclass of Diffusers' pipeline, and for AudioLDM it is
    `DualMarkAudioLDMPipeline`. Each takes its stock pipeline's arguments, and generates the trained duration by
    default. An AudioLDM model without a vocoder uses Griffin-Lim; to run it in a stock pipeline, pass
    `vocoder=pipe.vocoder` to that pipeline.

    A LoRA of ACE-Step is fused into the base model that it names. Pass `base_model=` to `from_pretrained` to name
    another base model, and `fuse=False` to keep the LoRA as an adapter.

    Example:
        ```python
        from diffusers_provenance import DualMarkAudioPipeline, Registry

        pipe = DualMarkAudioPipeline.from_pretrained("music-v1")  # needs no secret key
        audio = pipe("This is a harp music piece").audios[0]
        result = Registry.from_pretrained("music-v1-registry").attribute(audio, sampling_rate=pipe.sampling_rate)
        ```
    """

    modality = "audio"
    _model_description = "an audio model"
    _public_class_name = AUDIO

    @property
    def sampling_rate(self) -> int:
        """The sampling rate of the generated audio, in Hz."""
        raise NotImplementedError

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The default size of the autoencoder's output: `(samples,)`, or `(frames, bands)` of a spectrogram."""
        raise NotImplementedError

    @property
    def default_duration(self) -> float:
        """The length in seconds of the audio of a call that sets none."""
        raise NotImplementedError

    @override
    def get_duration_kwargs(self, seconds: float) -> dict[str, float]:
        """Return the call's arguments that set the length of the audio, whose names differ between families.

        Args:
            seconds: The length. ACE-Step's is rounded up to whole seconds.

        Returns:
            Keyword arguments, such as `{"audio_end_in_s": 10}`.

        Raises:
            ProvenanceError: If `seconds` is not positive, or is longer than Stable Audio's trained length.

        Example:
            ```python
            audio = pipe("a harp", **pipe.get_duration_kwargs(10)).audios[0]
            ```
        """
        if not 0 < seconds < math.inf:
            raise ProvenanceError(f"seconds must be positive and finite, got {seconds:g}")
        return self._get_duration_kwargs(seconds)

    def _get_duration_kwargs(self, seconds: float) -> dict[str, float]:
        raise NotImplementedError
