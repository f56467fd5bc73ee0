"""Prints a pin for the lowest release of each package that the product's requirements admit."""

import re
from pathlib import Path

text = (Path(__file__).parent.parent / "pyproject.toml").read_text()
lists = re.findall(r"^(?:dependencies|cluster|gpu-client) = \[(.*?)\]$", text, re.M | re.S)
print(*(f"{name}=={floor}" for name, floor in re.findall(r'"([\w-]+)>=([\d.]+)', "".join(lists))))
