"""Runs the training script: `python -m diffusers_provenance.training.codec`."""

from . import main

raise SystemExit(main())
