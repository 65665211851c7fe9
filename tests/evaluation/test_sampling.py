"""The concepts and prompts of sample requests."""

from collections import Counter
from itertools import product

import numpy as np

from diffusers_provenance.evaluation.sampling import build_dataset_requests, build_requests
from diffusers_provenance.media.dataset.concept_dataset import ImageDataset

from ..helpers.latent_models import create_watermarked_pipeline


def test_requests_cover_every_pair_and_cycle_the_concepts():
    pipeline = create_watermarked_pipeline("sd1")
    for concept_count, text_count in product(range(1, 7), repeat=2):
        labels = tuple((f"artist {index}",) for index in range(concept_count))
        pipeline.marks = pipeline.marks.model_copy(update={"labels": labels})
        texts = [f"text {index}" for index in range(text_count)]
        result = build_requests(pipeline, 2 * concept_count * text_count, texts=texts)
        assert tuple(request.label for request in result) == labels * 2 * text_count
        prompt_counts = Counter(request.prompt for request in result)
        assert prompt_counts == {f"{text} by {name}": 2 for text, (name,) in product(texts, labels)}
        assert len({request.prompt for request in result[: len(result) // 2]}) == len(prompt_counts)


def test_the_first_requests_cover_every_concept():
    pipeline = create_watermarked_pipeline("sd1")
    assert pipeline.marks.labels == (("ana", "cy"), ("cy",), ("bo",))
    assert [request.label for request in build_requests(pipeline, 3)] == [("ana", "cy"), ("bo",), ("cy",)]


def test_a_label_gets_the_captions_of_its_own_examples():
    captions = ["a cat", "a boat", "a dog"]
    dataset = ImageDataset([("CY", "ana"), ("bo",)], np.array([0, 1, 0]), np.arange(3), None, captions)
    prompts = {request.prompt for request in build_dataset_requests(create_watermarked_pipeline("sd1"), 9, dataset)}
    assert prompts == {"a cat by ana, cy", "a dog by ana, cy", "a boat by bo", *(f"{x} by cy" for x in captions)}
