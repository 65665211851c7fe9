"""Tiny stock pipelines of every kind that `watermark_pipeline` serves, and one with a preset output."""

from diffusers import AnimateDiffPipeline, DiffusionPipeline, MotionAdapter, StableDiffusionXLAutoBlocks

from .audio_models import create_stock_audio_pipeline
from .latent_models import create_stock_pipeline
from .transformer_models import TRANSFORMER_FAMILIES, create_transformer_pipeline, get_call_kwargs

SERVED_FAMILIES = ("sd1", "sdxl", "modular-sdxl", *TRANSFORMER_FAMILIES, "animatediff", "audioldm", "audioldm2")


def create_served_pipeline(family):
    """Return a stock pipeline, the arguments of a fast call without its prompt, and the output's media field."""
    kwargs, field_name = {"num_inference_steps": 2, "height": 48, "width": 48}, "images"
    if family in TRANSFORMER_FAMILIES:
        pipeline, kwargs = create_transformer_pipeline(family), get_call_kwargs(family)
    elif family.startswith("audioldm"):
        pipeline, field_name = create_stock_audio_pipeline(family), "audios"
        kwargs = {"num_inference_steps": 2, "audio_length_in_s": 2}
    elif family == "animatediff":
        pipeline, kwargs, field_name = _create_video_pipeline(), kwargs | {"num_frames": 3}, "frames"
    elif family == "modular-sdxl":
        pipeline = _create_modular_pipeline()
    else:
        pipeline = create_stock_pipeline(family)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline, kwargs, field_name


def _select_components(family, names):
    components = create_stock_pipeline(family).components
    return {name: components[name] for name in names}


def _create_video_pipeline():
    adapter = MotionAdapter((16, 16), 1, motion_num_attention_heads=2, motion_norm_num_groups=2)
    components = _select_components("sd2", ["vae", "text_encoder", "tokenizer", "unet", "scheduler"])
    pipeline = AnimateDiffPipeline(**components, motion_adapter=adapter)
    pipeline.unet.eval()
    return pipeline


def _create_modular_pipeline():
    pipeline = StableDiffusionXLAutoBlocks().init_pipeline()
    names = ["vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2", "unet", "scheduler"]
    pipeline.update_components(**_select_components("sdxl", names))
    return pipeline


class EchoPipeline(DiffusionPipeline):
    """Returns its argument, in place of a pipeline with that form of output."""

    def __init__(self):
        super().__init__()
        self.register_to_config()

    def __call__(self, output):
        return output
