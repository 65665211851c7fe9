"""Diffusers pipelines for watermarked and mirror models, and their loading and saving."""
