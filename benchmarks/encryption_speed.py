"""One encrypted round beside packed 2048-bit Paillier: every client encrypts, the server adds, a client decrypts.

Both run on one thread, sum the same integers, and are checked against the plain sum. The peer is `phe` with `gmpy2`,
with as many values in a ciphertext as its modulus holds. It is timed on a sample of its ciphertexts and scaled
linearly, and is not charged for rounding or serialising. Making keys is timed for neither.

`phe` is under the GPL, so the first run installs it into an environment of its own, build/peers/paillier.

    python benchmarks/encryption_speed.py
"""

import math
import statistics
import sys
import time

import numpy as np
from peers import Peer

from fedpac.encryption.cipher import encrypted_sum, generate_keys
from fedpac.encryption.fixed_point import FixedPoint

VALUES = 100_000
CLIENTS = 10
CASES = [(16, 1), (30, 64)]
REPEATS = 5
PEER_KEY_BITS = 2048
PEER_SAMPLE = 20
PEER = Peer("paillier", ("phe==1.5.0", "gmpy2==2.3.2"))


def peer_width(radix: int) -> int:
    """The most values that fit under any modulus of that many bits."""
    return math.floor((PEER_KEY_BITS - 1) / math.log2(radix))


def peer_sample_seconds(integers: np.ndarray, radix: int) -> float:
    width = peer_width(radix)
    sample = integers[:, : PEER_SAMPLE * width]
    job = {"key_bits": PEER_KEY_BITS, "radix": radix, "width": width, "uploads": sample.tolist()}
    answer = PEER.run("paillier_peer.py", job)
    if answer["sums"] != sample.sum(axis=0).tolist():
        sys.exit("The peer's sum is wrong.")
    return answer["seconds"]


def main() -> None:
    secret, public = generate_keys()
    uploads = list(np.random.default_rng(0).uniform(-1, 1, (CLIENTS, VALUES)))
    print(f"{VALUES:,} values, {CLIENTS} clients, medians of {REPEATS} alternating repeats\n")
    print(
        "| bits | FedPAC, s | Paillier, s | ratio | FedPAC, bytes/value | Paillier, bytes/value | Paillier timed on |"
    )
    print("| --- " * 7 + "|")
    for bits, limit in CASES:
        encoding = FixedPoint(bits, limit, (1 / CLIENTS,) * CLIENTS)
        integers = np.stack([encoding.encode(upload, client) for client, upload in enumerate(uploads)])
        radix = 2 * encoding.largest_sum + 1
        peer_ciphertexts = math.ceil(VALUES / peer_width(radix))
        ours, theirs = [], []
        for _ in range(REPEATS):
            started = time.perf_counter()
            total = encrypted_sum(uploads, encoding, secret, public)
            ours.append(time.perf_counter() - started)
            if not np.array_equal(total, encoding.decode(integers.sum(axis=0))):
                sys.exit("FedPAC's sum is wrong.")
            theirs.append(peer_sample_seconds(integers, radix) * peer_ciphertexts / PEER_SAMPLE)
        our_seconds, their_seconds = statistics.median(ours), statistics.median(theirs)
        our_bytes = len(secret.encrypt(uploads[0], encoding, 0)) / VALUES
        their_bytes = peer_ciphertexts * 2 * PEER_KEY_BITS / 8 / VALUES
        print(
            f"| {bits} | {our_seconds:.3f} | {their_seconds:.0f} | {their_seconds / our_seconds:.0f} "
            f"| {our_bytes:.2f} | {their_bytes:.2f} | {PEER_SAMPLE} of {peer_ciphertexts:,} ciphertexts a client |"
        )


if __name__ == "__main__":
    main()
