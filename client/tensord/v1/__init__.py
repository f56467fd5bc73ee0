"""Stubs generated from protos/tensord/v1 by `make stubs`."""
