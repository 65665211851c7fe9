"""Runs the training script: `python -m diffusers_provenance.training.promark`."""

from . import main

raise SystemExit(main())
