"""Adapters to other packages, one module each. A module imports its package; this one does not."""

# The attrs in which a set keeps the JSON files of a transformers model's folder.
MODEL_FILES = {
    "tensord.config": "config.json",
    "tensord.generation_config": "generation_config.json",
}
