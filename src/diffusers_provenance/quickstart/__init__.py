"""Trains and tests a small watermarked model in a few minutes on a CPU, with no download."""
