"""The calls on sets: building a version, publishing it, reading it and going back to it."""
