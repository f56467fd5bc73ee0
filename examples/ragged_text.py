"""A ragged text data set: documents of sentences of words, with no padding.

The words are a string tensor. Their ids are a dense one, which a two-level LoD cuts into sentences
and documents, so a batch of documents is one gather.
"""

from itertools import accumulate, pairwise

import numpy as np

import tensord
from tensord_server import Server

DOCUMENTS = [
    ["The café opens early", "Bread is warm"],
    ["Trains run late"],
    ["The bread is gone", "The CAFÉ closes", "Good night"],
]


def main() -> None:
    sentences = [sentence.split() for document in DOCUMENTS for sentence in document]
    lod = [[0, *accumulate(map(len, level))] for level in (DOCUMENTS, sentences)]
    with Server(places={"cpu": "16MiB"}) as server, tensord.connect(server.address) as store:
        words = store.feed("corpus/words", [word for sentence in sentences for word in sentence])
        distinct, ids = np.unique(words.lower().fetch(), return_inverse=True)
        vocabulary = store.feed("corpus/vocabulary", distinct)
        tokens = store.feed("corpus/tokens", ids, lod=lod)
        mean_length = words.lengths().mean().fetch()
        print(f"{len(ids)} words, {len(distinct)} distinct, {mean_length:.1f} letters on average")

        batch = tokens.sequences([2, 0]).save("batch")  # It has a LoD of its own.
        text = vocabulary[batch].fetch()
        documents, offsets = batch.lod
        for first, last in pairwise(documents):
            spans = pairwise(offsets[first : last + 1])
            print(". ".join(" ".join(text[start:stop]) for start, stop in spans))


if __name__ == "__main__":
    main()
