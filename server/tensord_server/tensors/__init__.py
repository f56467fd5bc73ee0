"""Dense and string tensors: meta on top of a holder. This layer knows nothing of names."""
