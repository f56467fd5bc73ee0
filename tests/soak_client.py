"""One client of the soak test. It works at random until its stdin closes, and checks every byte.

Every value proves itself: a blob is its seed and then that seed's bytes; a set's members all follow
from its version; and each write to the table keeps its columns equal and their sums at zero.
"""

import random
import select
import sys

import numpy as np

import tensord
from harness import KIB, MIB, random_bytes

SIZES = (100, 60 * KIB, 70 * KIB, MIB, 3 * MIB + 17, 5 * MIB)
MEMBERS = {"a": 3 * MIB, "b": 200 * KIB, "c": 64}


def blob(seed, nbytes):
    return np.concatenate([np.array([seed], np.int64).view(np.uint8), random_bytes(nbytes, seed)])


def check_blob(array):
    seed = int(array[:8].view(np.int64)[0])
    assert np.array_equal(array, blob(seed, len(array) - 8)), "a blob has a wrong byte"
    return seed


def check_table(table):
    assert (table == table[:, :1]).all(), "a row is half written"
    assert table[:, 0].sum() == 0, "a write is half applied"


def check_set(weights):
    assert weights.keys() == MEMBERS.keys()
    assert {check_blob(array) for array in weights.values()} == {int(weights.attrs["version"])}


def check_words(words):
    assert len(set(words.tolist())) == 1, "the strings are of two writes"


def work(store, rng, held):
    name, seed = f"blobs/{rng.randrange(60)}", rng.randrange(2**40)
    match rng.randrange(12):
        case 0 | 1 | 2:
            store.feed(name, blob(seed, rng.choice(SIZES)))
        case 3 | 4:
            check_blob(array := store.fetch(name))
            held[rng.randrange(2)] = (check_blob, array)
        case 5:
            store.delete(name)
        case 6:
            store["table"].scatter_add([rng.randrange(512), rng.randrange(512)], [[seed], [-seed]])
        case 7:
            check_table(table := store.fetch("table"))
            held[2] = (check_table, table)
        case 8:
            members = {key: blob(seed, nbytes) for key, nbytes in MEMBERS.items()}
            store.publish("set", members, attrs={"version": str(seed)})
        case 9:
            check_set(store.fetch_all("set"))
        case 10:
            check_words(store["words"].fill(f"wörd {seed}").upper().fetch())
        case 11:
            check_blob(store[name].copy().save(f"blobs/{rng.randrange(60)}").fetch())


def main(address, transport, seed):
    rng, held, steps = random.Random(seed), {}, 0
    with tensord.connect(address, transport=transport) as store:
        while not select.select([sys.stdin], [], [], 0)[0]:
            try:
                work(store, rng, held)
            except (tensord.NotFound, tensord.OutOfMemory):
                continue
            for check, array in held.values():
                check(array)
            steps += 1
            if steps == 5:
                print("working", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
