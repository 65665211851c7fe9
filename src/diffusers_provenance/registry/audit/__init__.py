"""Tests whether a model was trained on watermarked data, by pooling the evidence in its outputs."""

from .result import Audit, AuditPoint
from .run import combine_audits, run_audit
