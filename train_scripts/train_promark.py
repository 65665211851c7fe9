"""Fine-tune a diffusion model with ProMark: `accelerate launch train_scripts/train_promark.py --help`."""

import sys

if __name__ == "__main__":
    try:
        from diffusers_provenance.training.promark import main
    except KeyboardInterrupt:  # importing torch takes seconds
        sys.exit(130)
    sys.exit(main())
