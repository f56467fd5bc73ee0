"""Measurements of tensord beside a peer or a limit in the same run. See docs/performance.md."""
