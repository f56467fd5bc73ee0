"""One set of handlers, and the two thin shells that carry calls to it: gRPC and the local lane."""
