"""The arguments of the commands that sample, evaluate, publish or serve a model."""

from argparse import ArgumentParser, BooleanOptionalAction

from .options import (
    add_modality,
    add_option,
    add_output_lookup,
    add_output_recording,
    add_registry,
    add_result_signing,
    add_signing,
    add_trust_anchors,
)


def _add_sampling(parser: ArgumentParser, count: int | None) -> None:
    default = count or "16, or 1,000 table rows"
    add_option(
        parser, "--num-images --num-samples N", f"the total number of samples (default: {default})", default=count
    )
    add_option(parser, "--steps N", "the number of denoising steps (default: 20; for a table, the model's)")
    add_option(parser, "--seed SEED", "sample i starts from the noise of seed SEED + i (default: 0)", default=0)
    add_option(
        parser, "--prompt TEXT", "a prompt for a text-conditioned model; repeatable", action="append", default=[]
    )
    add_option(
        parser, "--guidance-scale X", "a text- or class-conditional model's guidance scale (default: the pipeline's)"
    )
    add_option(parser, "--seconds X", "the length of each audio sample (default: the pipeline's)")
    dtypes = ["float32", "float16", "bfloat16"]
    parser.add_argument("--dtype", choices=dtypes, default="float32", help="the model's precision (default: float32)")


def add_generate_arguments(parser: ArgumentParser) -> None:
    """Generate samples with a watermarked or mirror diffusion model.

    No existing file is replaced. The exit status is 1 if the safety checker blocks a sample.
    """
    add_option(parser, "model MODEL", "the model: a directory or a Hub id")
    add_option(parser, "--output DIR", "write DIR/<concept>/<seed>.png or .wav, or DIR/samples.csv", required=True)
    add_option(
        parser, "--concept NAME", "a concept to generate; repeatable (default: all, in rotation)", action="append"
    )
    add_option(parser, "--registry REGISTRY", "the model's registry, for its revocations and MDM-dual's secret tokens")
    add_option(
        parser, "--image FILE", "an input of an image restoration model; repeatable", action="append", default=[]
    )
    add_option(parser, "--conditions FILE", "for a tabular model: rows whose missing cells and columns are generated")
    _add_sampling(parser, None)
    add_option(parser, "--batch-size N", "samples per batch (default: as many as fit in a megapixel, up to 16)")
    add_signing(parser)
    add_output_recording(parser)


def add_evaluate_arguments(parser: ArgumentParser) -> None:
    """Measure attribution and quality against controls, for a model or for a codec.

    A wrong key is always a control. An audio model also gets the Dual Attribution Benchmark, which needs the train
    extra.
    """
    add_registry(parser)
    group = parser.add_mutually_exclusive_group(required=True)
    add_option(group, "--model MODEL", "evaluate this model, on samples from pure noise")
    add_option(group, "--files PATH", "evaluate the codec: watermark, save and attribute these files", nargs="+")
    add_option(
        parser, "--output DIR", "write report.json, figures and samples into this directory; required with --model"
    )
    add_option(
        parser, "--fpr X", "the bound on the false-positive rate per file (default: 1e-3 with --model, else 1e-6)"
    )
    add_option(parser, "--edits", "with --files: also apply attacks, such as compression, cropping and noise")
    add_option(parser, "--vae MODEL", "with --files: also apply a round trip through this autoencoder")
    add_option(parser, "--size N", "with --files: first crop and resize each image to N x N pixels")
    add_option(parser, "--unmarked MODEL", "a control: the same fine-tune, trained with --unmarked")
    add_option(parser, "--base MODEL", "a control: the base model")
    add_option(parser, "--without-wcl MODEL", "a control for audio: the same fine-tune, trained with --lambda_wcl 0")
    add_option(
        parser, "--data SOURCE", "training data without a watermark: the KID reference, and the source of prompts"
    )
    add_option(
        parser, "--image-column --audio-column NAME", "the media column of --data (default: detected)", dest="column"
    )
    add_option(
        parser, "--concept-column NAME", "the concept columns of --data, separated by commas (default: detected)"
    )
    add_option(parser, "--caption-column NAME", "the caption column of --data (default: detected)")
    add_option(
        parser, "--literal-directory-names", "treat every subdirectory of --data as a concept, even train or test"
    )
    model = "facebook/dinov2-small"
    add_option(
        parser, "--quality-model MODEL", f"the image features of the KID, or none (default: {model})", default=model
    )
    add_option(
        parser, "--paper-protocol", "also run ProMark's protocol: noise and denoise watermarked images of --data"
    )
    _add_sampling(parser, 200)


def add_publish_arguments(parser: ArgumentParser) -> None:
    """Upload a model, a registry or a learned codec to the Hugging Face Hub.

    A model's registry goes to a separate, private repository.
    """
    parser.allow_abbrev = False  # --let-anyone-forge-marks must be typed in full
    add_option(parser, "directory DIR", "the model, registry or learned codec")
    add_option(parser, "repo REPO", "the repository id, such as acme/studio-v1")
    group = parser.add_mutually_exclusive_group()
    add_option(group, "--registry DIR", "the model's registry (default: the model's directory name plus -registry)")
    add_option(group, "--no-registry", "do not upload the registry, which contains the key")
    add_option(parser, "--registry-repo REPO", "the registry's repository, created private (default: REPO-registry)")
    add_option(parser, "--space REPO", "deploy the web app as a Space, which reads the registry with $REGISTRY_TOKEN")
    add_option(parser, "--private", "create the model's repository and the Space as private too")
    add_option(parser, "--license ID", "the licence identifier of the model card (default: the base model's)")
    add_option(parser, "--base-model REPO", "the Hub id of the base model or its file, if training loaded a local copy")
    add_option(parser, "--concept-details", "also publish each concept's owner, licence and URL")
    add_option(parser, "--dry-run", "print the files and the card of each repository, and upload nothing")
    consequence = "anyone can then detect, forge and remove its watermarks, permanently"
    add_option(parser, "--let-anyone-forge-marks", f"allow a public repository for the registry: {consequence}")


def add_serve_arguments(parser: ArgumentParser) -> None:
    """Run a web app that attributes uploaded files.

    It needs the app extra.
    """
    add_option(
        parser, "registries REGISTRY", "the registries to test against (default: a demo with examples)", nargs="*"
    )
    add_option(
        parser, "--host HOST", "the address to listen on (default: 127.0.0.1, the loopback)", default="127.0.0.1"
    )
    add_option(parser, "--port N", "the port to listen on (default: the first free port from 7860)")
    help = "show each concept's owner, licence and URL (default: only on a loopback --host)"
    add_option(parser, "--concept-details", help, action=BooleanOptionalAction)
    add_trust_anchors(parser)
    add_output_lookup(parser)
    add_result_signing(parser)


def add_quickstart_arguments(parser: ArgumentParser) -> None:
    """Train a small watermarked model, then generate samples and attribute them.

    It takes under two minutes on a CPU for the synthetic images, and downloads nothing. Audio needs the train extra.
    """
    add_option(
        parser, "--output DIR", "write the registry, the model and the samples into this directory", required=True
    )
    add_modality(parser)
    add_option(parser, "--data DIR", "training data in a subdirectory per concept (default: synthetic data)")
    add_option(parser, "--steps N", "training steps (default: 350, 1,500 for images in --data, 600 for audio)")
