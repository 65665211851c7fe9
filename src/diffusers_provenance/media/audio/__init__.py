"""Reading and writing audio files, with their metadata."""
