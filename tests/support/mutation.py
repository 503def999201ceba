"""Seeded mutation of byte strings, for the fuzz tests."""

import random


def iter_mutations(seeds, count):
    """Yield `seeds`, then `count` copies with one to three insertions, deletions or splices."""
    yield from seeds
    rng = random.Random(0)
    for _ in range(count):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            donor = rng.choice(seeds)
            splice = donor[rng.randrange(len(donor)) :][: rng.randint(1, 40)]
            offset, deleted_count = rng.randint(0, len(data)), rng.choice([0, 1, 1, 8, 100])
            data[offset : offset + deleted_count] = rng.choice([b"", rng.randbytes(1), splice])
        yield bytes(data)
