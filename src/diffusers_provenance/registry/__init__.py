"""The registry: marking, attribution, audits and ledgers."""

lazy from .audit import Audit
lazy from .registries import Registries
lazy from .registry import Registry
