"""Model cards, repository contents and Spaces."""
