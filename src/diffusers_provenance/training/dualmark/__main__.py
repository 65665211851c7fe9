"""Runs the training script: `python -m diffusers_provenance.training.dualmark`."""

from . import main

raise SystemExit(main())
