"""Between users' values (NumPy, strings, torch, Arrow) and payloads."""
