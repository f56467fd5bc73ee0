"""Stubs generated from protos/tensord/v1 by `make stubs`."""

from typing import Any

from google.protobuf import symbol_database
from google.protobuf.descriptor import Descriptor


def message_class(described: Descriptor) -> Any:
    """The generated class. `message_factory.GetMessageClass` would need protobuf 4.22."""
    return symbol_database.Default().GetSymbol(described.full_name)
