"""The ways to a server: gRPC, the local lane, and the link that chooses between them."""
