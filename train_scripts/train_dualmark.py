"""Fine-tune an audio model with DualMark: `accelerate launch train_scripts/train_dualmark.py --help`."""

import sys

if __name__ == "__main__":
    try:
        from diffusers_provenance.training.dualmark import main
    except KeyboardInterrupt:  # importing torch takes seconds
        sys.exit(130)
    sys.exit(main())
