"""Homomorphic encryption of uploads: the clients' fixed-point encoding, the cipher and its keys."""
