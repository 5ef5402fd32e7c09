"""Readers of the forms in which people keep records. `fedpac.data.loading` is the way in."""
