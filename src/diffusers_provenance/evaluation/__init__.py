"""Metrics, attacks and evaluation protocols. They return data, which `reporting` formats."""
