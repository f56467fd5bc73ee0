"""Places and the bytes in them. This layer knows nothing of tensors or names."""
