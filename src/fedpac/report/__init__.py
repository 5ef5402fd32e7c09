"""A result in plain words, and as one HTML page."""
