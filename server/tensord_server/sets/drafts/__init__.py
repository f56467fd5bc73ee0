"""Versions that several writers build over many calls."""
