"""Reads and writes images, audio, tables and training data sets."""
