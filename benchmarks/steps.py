"""Versions of a real model that are one optimizer step apart, as a trainer would publish them."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"
RATE = 1e-6
_WARM_STEPS = 5
_TOKENS = 256

Weights = dict[str, Any]


class Step:
    """One step of AdamW on float32 master weights. It learns from this project's manual."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        text = "".join(p.read_text() for p in sorted(Path(__file__).parents[1].glob("docs/*.md")))
        tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text[:20_000]).input_ids)
        masters = {key: value.detach() for key, value in model.named_parameters()}
        # The checkpoint is bfloat16, so no weight is near a rounding boundary. In a run that has
        # gone on for a while they lie anywhere, which random low bits stand for.
        for value in masters.values():
            bits = value.view(torch.int32)
            bits += torch.randint_like(bits, 1 - 2**15, 2**15) * (value != 0)
        optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
        for number, batch in enumerate(tokens.split(_TOKENS)[: _WARM_STEPS + 1]):
            if number == _WARM_STEPS:
                self._before = {key: value.clone() for key, value in masters.items()}
            model(batch[None], labels=batch[None]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        self._updates = {key: value - self._before[key] for key, value in masters.items()}
        self.old = self.after(0)

    def after(self, scale: float = 1.0) -> Weights:
        """The weights after the step, had its rate been so many times as high."""
        return {k: v.add(self._updates[k], alpha=scale).bfloat16() for k, v in self._before.items()}

    def share_changed(self, new: Weights) -> float:
        pairs = (
            (new[key].view(torch.int16), old.view(torch.int16)) for key, old in self.old.items()
        )
        changed = sum(int(torch.count_nonzero(a != b)) for a, b in pairs)
        return changed / sum(int(old.numel()) for old in self.old.values())

    def changing(self, share: float) -> Weights:
        """The same step, at the rate that changes that share of the elements."""
        scale = 1.0
        while abs((found := self.share_changed(new := self.after(scale))) / share - 1) > 0.01:
            scale *= share / found
        return new
