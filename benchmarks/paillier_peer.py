"""One round of packed Paillier. `encryption_speed.py` runs this in an environment that has `phe`.

It reads the clients' integers and the radix as JSON on stdin, and prints the round's seconds and its sums.
"""

import json
import sys
import time

from phe import paillier, util


def pack(integers: list[int], radix: int) -> int:
    packed = 0
    for integer in reversed(integers):
        packed = packed * radix + integer
    return packed


def main() -> None:
    if not util.HAVE_GMP:
        sys.exit("phe did not find gmpy2, and would be timed unfairly.")
    job = json.load(sys.stdin)
    radix, width, uploads = job["radix"], job["width"], job["uploads"]
    public, secret = paillier.generate_paillier_keypair(n_length=job["key_bits"])
    offset = pack([radix // 2] * width, radix)
    sums = []
    started = time.perf_counter()
    for start in range(0, len(uploads[0]), width):
        packed = (pack(upload[start : start + width], radix) % public.n for upload in uploads)
        first, *others = (paillier.EncryptedNumber(public, public.raw_encrypt(each)) for each in packed)
        total = sum(others, first).ciphertext(be_secure=False)  # Each term is randomised already.
        plain = (secret.raw_decrypt(total) + offset) % public.n
        for _ in range(width):
            plain, digit = divmod(plain, radix)
            sums.append(digit - radix // 2)
    json.dump({"seconds": time.perf_counter() - started, "sums": sums}, sys.stdout)


if __name__ == "__main__":
    main()
