"""Attacks: common transformations of a file, for measuring a watermark's robustness."""
