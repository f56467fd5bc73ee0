"""The local lane: its socket, its clients' sessions, and the memory that it shares with them."""
