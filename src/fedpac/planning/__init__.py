"""Pilot, certify, and say what would help when nothing is certified."""
