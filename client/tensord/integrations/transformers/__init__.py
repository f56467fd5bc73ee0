"""Models of Hugging Face's transformers that run on the server's memory.

publish_model(store, "policy", model)
model = from_store(store, "policy")
for weights in tensord.follow(store, "policy", framework="torch"):
    swap_weights(model, weights)
"""

from tensord.integrations.transformers.adapters import load_adapter, publish_adapter
from tensord.integrations.transformers.callback import PublishCallback
from tensord.integrations.transformers.publishing import publish_model
from tensord.integrations.transformers.swapping import from_store, swap_weights
from tensord.integrations.transformers.tokenizers import tokenizer_from_store

__all__ = [
    "PublishCallback",
    "from_store",
    "load_adapter",
    "publish_adapter",
    "publish_model",
    "swap_weights",
    "tokenizer_from_store",
]
