"""Train a model that never leaves a convex set: `accelerate launch train_scripts/train_mirror.py --help`."""

import sys

if __name__ == "__main__":
    try:
        from diffusers_provenance.training.mirror import main
    except KeyboardInterrupt:  # importing torch takes seconds
        sys.exit(130)
    sys.exit(main())
