"""Count the random tokens that masking keeps whole when no name announces them."""

import random
import string

from unstall.common.masking.text import mask_command

TOKENS = 10_000
ALPHANUMERIC = string.ascii_letters + string.digits
KINDS = {
    "letters and digits": (ALPHANUMERIC, (12, 16, 20, 32)),
    "base64": (ALPHANUMERIC + "+/", (40,)),
    "URL-safe base64": (ALPHANUMERIC + "-_", (20, 43)),
    "hex": ("0123456789abcdef", (16, 32)),
}

if __name__ == "__main__":
    draw = random.Random(0)
    print("| alphabet | length | kept |\n|---|---|---|")
    for kind, (alphabet, lengths) in KINDS.items():
        for length in lengths:
            tokens = ["".join(draw.choices(alphabet, k=length)) for _ in range(TOKENS)]
            print(f"| {kind} | {length} | {sum(mask_command([token]) == (token,) for token in tokens)} |")
