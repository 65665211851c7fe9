"""The output log, its perceptual fingerprints, and the saving of generated outputs."""

lazy from .log import OutputLog, OutputRecord
lazy from .saving import save_output
