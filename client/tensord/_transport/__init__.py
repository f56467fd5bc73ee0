"""The lanes to a server, and the link that chooses among them and reconnects."""
