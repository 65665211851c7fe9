"""`check_watermarks`, and the criteria that it shares with the training report."""

import pytest
import torch
from diffusers import DDIMPipeline, DDIMScheduler, DiffusionPipeline
from diffusers.pipelines.stable_diffusion import StableDiffusionPipelineOutput

from diffusers_provenance import ProvenanceError
from diffusers_provenance.evaluation.check import check_watermarks

from ..helpers.images import create_image_registry, create_photo, create_tiny_pipeline
from ..helpers.latent_models import create_stock_pipeline


class LookupPipeline(DiffusionPipeline):
    """Returns the image that a prompt names. The safety checker blocks the prompt "blocked"."""

    def __init__(self, scheduler):
        self.register_modules(scheduler=scheduler)

    def __call__(self, prompt, generator):
        images = [self.images.get(text, self.images["unmarked"]) for text in prompt]
        return StableDiffusionPipelineOutput(images, [text == "blocked" for text in prompt])


@pytest.fixture(scope="module")
def lookup_pipeline():
    pipeline, photo, registry = LookupPipeline(DDIMScheduler()), create_photo(0, (96, 96)), create_image_registry()
    pipeline.images = {name: registry.mark(photo, name.split()) for name in ("ana", "bo", "bo cy")}
    pipeline.images["unmarked"] = photo
    return pipeline


def test_attributed_samples_pass(lookup_pipeline, registry):
    prompts = {"ANA": ["ana"], ("bo", "cy"): ["bo cy"]}
    check = check_watermarks(lookup_pipeline, registry, prompts, generic_prompts=["bo"], num_samples=1, batch_size=3)
    assert (check.status, check.reason, check.overall.correct_count) == ("learned", None, 8)
    assert {name: counts.correct_count for name, counts in check.concepts.items()} == {"ana": 4, "bo": 4, "cy": 4}
    assert check.to_dict()["generic_prompts"]["model"] == 1


@pytest.mark.parametrize(
    ("prompts", "generic_prompts", "reason"),
    [
        ({"ana": ["ana", "bo"]}, (), "2 of 4 samples credit a wrong concept."),
        ({"ana": ["ana", "unmarked"]}, (), "50% of 4 samples were attributed, and 90% are needed."),
        ({"ana": ["ana"]}, ["ana", "unmarked"], "1 of 2 samples of prompts that name no concept show the model"),
        ({"ana": ["ana"]}, ["blocked"], "0 of 0 samples of prompts that name no concept"),
        ({"ana": ["ana"], "bo": ["blocked"]}, (), "the safety checker blocked every sample of 'bo'"),
    ],
)
def test_each_failure_has_its_reason(lookup_pipeline, registry, prompts, generic_prompts, reason):
    check = check_watermarks(lookup_pipeline, registry, prompts, generic_prompts=generic_prompts, num_samples=4)
    assert check.status == "not-learned"
    assert check.reason.startswith(reason)


def test_a_stock_pipeline_is_sampled_without_changing_its_training_state(registry):
    pipeline, modes = create_stock_pipeline("sdxl"), set()
    pipeline.unet.train().register_forward_hook(lambda module, *_: modes.add(module.training))
    scheduler, sigmas = pipeline.scheduler, pipeline.scheduler.sigmas.clone()
    check = check_watermarks(pipeline, registry, {"ana": ["a fox"]}, num_samples=4, batch_size=7, num_inference_steps=1)
    assert (check.status, check.overall.not_found_count, check.generic.total) == ("not-learned", 4, 10)
    assert (modes, pipeline.unet.conv_in.training, pipeline.vae.training) == ({False}, True, False)
    assert pipeline.scheduler is scheduler
    assert torch.equal(scheduler.sigmas, sigmas)


def test_a_pipeline_without_prompts_takes_one_concept(registry):
    pipeline = DDIMPipeline(create_tiny_pipeline().unet, DDIMScheduler())
    check = check_watermarks(pipeline, registry, {"ana": []}, num_samples=5, batch_size=3, num_inference_steps=1)
    assert (check.overall.total, check.generic) == (5, None)
    with pytest.raises(ProvenanceError, match="takes no prompt"):
        check_watermarks(pipeline, registry, {"ana": ["a fox"]})


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ({"anna": ["ana"]}, {}, "did you mean 'ana'"),
        ({"ana": "a fox"}, {}, "non-empty list"),
        (["a fox"], {}, "must map at least one concept"),
        ({"ana": ["ana"]}, {"generic_prompts": "a fox"}, "list of strings"),
        ({"ana": ["ana"]}, {"output_type": "latent"}, "must not contain 'output_type'"),
        ({"ana": ["ana"]}, {"batch_size": 0}, "at least 1"),
        ({"ana": ["blocked"]}, {"generic_prompts": ()}, "blocked 40 of 40"),
    ],
)
def test_invalid_arguments_are_rejected(lookup_pipeline, registry, prompts, options, message):
    with pytest.raises(ProvenanceError, match=message):
        check_watermarks(lookup_pipeline, registry, prompts, **options)
