"""Aspect-ratio buckets: their sizes, and the order of a bucketed stream."""

import pickle
from collections import Counter
from functools import partial
from itertools import batched

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from diffusers_provenance.media.dataset import load_concept_dataset
from diffusers_provenance.training.buckets import AspectRatioBuckets, list_bucket_sizes
from diffusers_provenance.training.stream import Example, SampleStream, get_sample_index


@pytest.mark.parametrize(
    ("side", "size_multiple", "expected_multiple"),
    [(1024, 32, 64), (512, 64, 64), (256, 16, 64), (128, 16, 32), (768, 128, 128)],
)
def test_bucket_sizes_are_aligned_and_have_about_the_models_area(side, size_multiple, expected_multiple):
    sizes = np.array(list_bucket_sizes((side, side), size_multiple))
    assert tuple(sizes[0]) == (side, side)
    assert np.gcd.reduce(sizes.flatten()) == expected_multiple
    assert 0.7 * side**2 < sizes.prod(axis=1).min() <= sizes.prod(axis=1).max() == side**2
    assert (sizes[:, 0] / sizes[:, 1]).max() == (sizes[:, 1] / sizes[:, 0]).max() == 4


def test_photos_get_the_sizes_that_sdxl_was_trained_on():
    source_sizes = np.array([(500, 500), (3000, 4000), (1080, 1920), (6000, 4000), (10, 9000)])
    buckets = AspectRatioBuckets(list_bucket_sizes((1024, 1024), 32), source_sizes, 4)
    assert [*map(buckets.get_size, range(5))] == [(1024, 1024), (896, 1152), (768, 1344), (1216, 832), (512, 2048)]


@settings(max_examples=25)
@given(st.integers(0, 2**31), st.integers(1, 5), st.lists(st.sampled_from([1, 2, 4]), min_size=2, max_size=12))
def test_batches_have_one_size_and_delay_only_a_few_examples(seed, batch_size, widths):
    groups, source_sizes = np.split(np.arange(len(widths)), [1]), np.array([(2, width) for width in widths])
    create_buckets = partial(AspectRatioBuckets, list_bucket_sizes((64, 64), 1), source_sizes, batch_size)
    buckets, get_index = create_buckets(), partial(get_sample_index, groups=groups, seed=seed)
    order = [buckets.get_source_position(position, get_index) for position in range(40 * batch_size)]
    assert all(
        len({widths[get_index(item)] for item in batch}) == 1 for batch in batched(order, batch_size, strict=True)
    )
    max_delayed_count = len(set(widths)) * (batch_size - 1)
    assert len(set(order)) == len(order) > max(order) - max_delayed_count
    label_counts = Counter(get_index(item) == 0 for item in order)
    assert abs(label_counts[True] - label_counts[False]) <= max_delayed_count + 1
    assert create_buckets().get_source_position(len(order) - 3, get_index) == order[-3]  # as after resuming


@pytest.fixture
def stream(sdxl_options):
    dataset = load_concept_dataset(str(sdxl_options["train_data_dir"]))
    source_sizes = dataset.check_readable((32, 32))
    buckets = AspectRatioBuckets(list_bucket_sizes((32, 32), 4), np.array(source_sizes), 2)
    return SampleStream(dataset, (32, 32), 3, 0, True, random_flip=True, source_sizes=source_sizes, buckets=buckets)


def test_a_worker_process_gets_the_same_bucketed_stream(stream):
    expected = [stream[position] for position in range(5)]
    copy = pickle.loads(pickle.dumps(stream))
    expected += [stream[position] for position in range(5, 12)]
    torch.testing.assert_close([copy[position] for position in range(12)], expected, rtol=0, atol=0)


@pytest.mark.parametrize(("is_flipped", "expected_left"), [(False, 5), (True, 15)])
def test_the_crop_corner_is_mirrored_under_a_flip(stream, is_flipped, expected_left):
    resized = stream.dataset.load_tensor(1, (44, 96))
    example = Example(1, (44, 76), 0.25, is_flipped, 0.0)
    assert stream.get_crop_corner(example) == (0, expected_left)
    resized = resized.flip(-1) if is_flipped else resized
    assert torch.equal(stream.load_sample(example), resized[..., expected_left : expected_left + 76])
