"""Models of Hugging Face's transformers that run on the server's memory.

publish_model(store, "policy", model)
model = from_store(store, "policy")
for weights in tensord.follow(store, "policy", framework="torch"):
    swap_weights(model, weights)
"""

from tensord.integrations.transformers.publishing import publish_model
from tensord.integrations.transformers.swapping import from_store, swap_weights

__all__ = ["from_store", "publish_model", "swap_weights"]
