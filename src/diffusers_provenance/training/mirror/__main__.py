"""Runs the training script: `python -m diffusers_provenance.training.mirror`."""

from . import main

raise SystemExit(main())
