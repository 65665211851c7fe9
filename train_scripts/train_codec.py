"""Train a learned codec for an autoencoder: `accelerate launch train_scripts/train_codec.py --help`."""

import sys

if __name__ == "__main__":
    try:
        from diffusers_provenance.training.codec import main
    except KeyboardInterrupt:  # importing torch takes seconds
        sys.exit(130)
    sys.exit(main())
