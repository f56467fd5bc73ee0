"""The file formats of `load` and `save`. None of them unpickles anything."""
