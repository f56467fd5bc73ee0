"""The server's memory as a local client has it: mappings, pins and the shared index."""
