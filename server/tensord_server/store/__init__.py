"""What every call works with: the store, its claims, leases and waits."""
