"""Adapters for autoencoders, noise schedules and denoisers."""
