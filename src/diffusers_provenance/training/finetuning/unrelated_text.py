"""Phrases that describe neither a sample nor its concepts.

Guidance multiplies the difference between the predictions for a prompt and for the negative prompt. Training on these
phrases puts the model's watermark in both, for prompts that resemble no caption of the data.
"""

import random
import re
from collections.abc import Iterable

_PHRASE_COUNT, _MAX_WORD_COUNT = 128, 10
# Words that are common in prompts and in negative prompts. Each is rare in training, so that it keeps its meaning.
_WORDS = """
a an the of in on at with and under over near behind without two three many very some by
photo photograph picture painting drawing sketch illustration render portrait poster logo diagram cartoon closeup style
man woman child crowd astronaut robot knight chef dancer farmer pirate wizard sailor teacher musician
fox owl whale tiger rabbit dragon butterfly elephant turtle penguin wolf bee camel parrot octopus
castle bridge tower kitchen library market harbour temple street cabin factory garden stadium village tunnel
mountain river desert forest ocean island valley glacier meadow volcano canyon lake sky moon galaxy
teapot guitar bicycle lamp chair book clock umbrella camera bottle hat violin rocket mirror ladder
apple bread cake coffee soup pizza cheese lemon mushroom tulip cactus oak feather crystal candle
red blue green yellow purple orange black white grey golden silver pastel neon dark bright
old new tiny huge quiet busy empty ancient modern wooden metal glass soft sharp abstract
running sleeping flying reading standing floating burning melting smiling waiting sitting playing
morning sunset night winter summer autumn spring rain snow fog storm shadow sunlight yesterday future
detailed realistic cinematic minimal vintage beautiful masterpiece blurry low quality ugly distorted noisy text 4k
""".split()  # noqa: SIM905


def create_unrelated_phrases(concepts: Iterable[str]) -> tuple[str, ...]:
    """Return a fixed list of random phrases, without any word of the names in `concepts`."""
    excluded = {word for name in concepts for word in re.findall(r"[^\W_]+", name.casefold())}
    generator = random.Random(0)
    phrases = (generator.choices(_WORDS, k=1 + index % _MAX_WORD_COUNT) for index in range(_PHRASE_COUNT))
    return tuple(" ".join(word for word in words if word not in excluded) for words in phrases)
