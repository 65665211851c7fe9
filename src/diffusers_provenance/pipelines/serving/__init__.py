"""Watermarks the outputs of any Diffusers pipeline, without training."""
