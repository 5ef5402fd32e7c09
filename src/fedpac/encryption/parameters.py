"""The BFV parameters. They meet SEAL's limit for 128-bit security, and they belong to format 1 of keys and uploads."""

DEGREE = 4096
COEFFICIENT_BITS = (60, 49)
PLAIN_MODULUS = 1099511480321

VALUE_SLOTS = DEGREE - 1
"""The slots of a chunk that hold values. The last one holds a check value."""

LARGEST_CHUNK_BYTES = 2 * DEGREE * 8 + 164
"""Two polynomials of 64-bit words, with room for SEAL's and TenSEAL's framing, which takes 131 bytes."""

MOST_CLIENTS = 10_000
"""A fresh chunk's noise is under 22, and decryption is exact while the sum's is under 2⁶⁰ / 2⁴¹ = 524,288."""
