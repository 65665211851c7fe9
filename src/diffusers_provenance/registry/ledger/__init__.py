"""Computes each contributor's fraction of a model's outputs. `reporting.ledger_report` writes the result."""

from .statement import Statement
