"""The server's GPU memory as a local client maps it."""
