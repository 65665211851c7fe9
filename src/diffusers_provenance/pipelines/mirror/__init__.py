"""Mirror Diffusion: a diffusion model in a dual space, whose samples are mapped back into a convex set."""

from .pipeline import MirrorDiffusionPipeline, MirrorPipelineOutput
from .space import MirrorSpaceConfig
