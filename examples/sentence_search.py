"""An embedding service: two processes append sentences and their vectors, and a third searches.

    python examples/sentence_search.py ["a question" ...]

It needs tensord's extra `transformers`, and downloads sentence-transformers/all-MiniLM-L6-v2.
"""

import itertools
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tensord
from tensord_server import Server

MODEL, WIDTH = "sentence-transformers/all-MiniLM-L6-v2", 384
TOPICS = {
    "kitchen": (
        ["The baker", "My neighbour", "A young cook"],
        ["kneads the dough", "simmers a tomato sauce", "sharpens a knife", "roasts potatoes"],
    ),
    "workshop": (
        ["The mechanic", "An apprentice", "Our engineer"],
        ["repairs a bicycle", "welds a steel frame", "changes the engine oil", "sharpens a chisel"],
    ),
}
TIMES = ["at dawn", "before lunch", "on Sundays", "late at night"]
QUESTIONS = ["Who is making bread?", "Fixing a bike", "Keeping a blade keen"]


def embedder() -> Callable[[Sequence[str]], Any]:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL)
    torch.set_num_threads(1)

    def embed(sentences: Sequence[str]) -> Any:
        """The mean over each sentence's tokens, as this model was trained to be used."""
        batch = tokenizer(list(sentences), padding=True, return_tensors="pt")
        with torch.inference_mode():
            tokens, mask = model(**batch).last_hidden_state, batch["attention_mask"][..., None]
        return ((tokens * mask).sum(1) / mask.sum(1)).numpy()

    return embed


def add_sentences(address: str, topic: str) -> None:
    store, embed = tensord.connect(address), embedder()
    sentences = [f"{' '.join(words)}." for words in itertools.product(*TOPICS[topic], TIMES)]
    for start in range(0, len(sentences), 8):
        some = sentences[start : start + 8]
        store.append(
            {"docs/vectors": embed(some), "docs/text": some, "docs/topic": [topic] * len(some)}
        )


def search(store: tensord.Store, query: Any, topics: Sequence[str]) -> tuple[float, str]:
    """The best sentence on one of the topics. Its score and its text are from one moment."""
    vectors, text, topic = (store[f"docs/{key}"] for key in ("vectors", "text", "topic"))
    scores = vectors @ query / (vectors.norm(axis=1) * np.linalg.norm(query))
    best = tensord.where(topic.isin(list(topics)), scores, -np.inf).topk(1)
    (score,), (sentence,) = store.evaluate(best.values, text[best.indices])
    return score, sentence


def main() -> None:
    with Server({"cpu": "64MiB"}) as server, tensord.connect(server.address) as store:
        store.create("docs/vectors", (0, WIDTH), "float32")
        store.create("docs/text", 0, "string")
        revision = store.create("docs/topic", 0, "string").revision
        spawn = multiprocessing.get_context("spawn")
        appenders = [spawn.Process(target=add_sentences, args=(server.address, t)) for t in TOPICS]
        for process in appenders:
            process.start()
        questions = sys.argv[1:] or QUESTIONS
        queries = embedder()(questions)
        while any(process.is_alive() for process in appenders):
            try:
                revision = store.wait("docs", after=revision, timeout=0.5)
            except tensord.Timeout:
                continue
            score, sentence = search(store, queries[0], list(TOPICS))
            print(f"{len(store['docs/text']):3} rows: {score:.2f} {sentence}")
        if any(process.exitcode for process in appenders):
            sys.exit("an appender has failed")
        for question, query in zip(questions, queries, strict=True):
            print(question)
            for topic in TOPICS:
                score, sentence = search(store, query, [topic])
                print(f"  {topic}: {score:.2f} {sentence}")


if __name__ == "__main__":
    main()
