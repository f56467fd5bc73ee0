"""Publishes a model from transformers' `Trainer`, and from the trainers that are built on it."""

import secrets
from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback

from tensord import InvalidArgument, Store
from tensord._convert.shards import is_dtensor
from tensord.integrations.transformers import tokenizers
from tensord.integrations.transformers.adapters import publish_adapter
from tensord.integrations.transformers.publishing import publish_with

_OWN_OPTIONS = "tag", "writers", "rank"


class PublishCallback(TrainerCallback):  # type: ignore[misc]
    """Publishes the model after every so many steps and at the end, with the attr "step".

    The options are those of `publish_model`, and the tokenizer is the trainer's unless one is
    given. With `only_adapter` they are those of `publish_adapter`. `revision` is the last one.
    """

    def __init__(
        self,
        store: Store,
        prefix: str,
        *,
        every: int = 1,
        only_adapter: bool = False,
        **options: Any,
    ) -> None:
        if type(every) is not int or every < 1:
            raise InvalidArgument(f"every must be a number of steps, 1 or more, not {every!r:.80}")
        if given := [name for name in _OWN_OPTIONS if name in options]:
            raise InvalidArgument(f"the callback finds the {given[0]} itself; leave it out")
        self.store, self.prefix, self.every = store, prefix, every
        self.revision: int | None = None
        self._only_adapter = only_adapter
        self._options = options
        self._tokenizer: dict[str, Any] = {}
        self._run = ""  # Random, since a job that resumes repeats its steps' numbers.
        self._step: int | None = None  # The last that was published.

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if any(hasattr(x, "_flat_param") for x in given["model"].modules()) or any(
            hasattr(x, "ds_id") for x in given["model"].parameters()
        ):
            raise InvalidArgument("FSDP1 and DeepSpeed's ZeRO-3 flatten the weights; use FSDP2")
        run = [secrets.token_hex(8)]
        if args.world_size > 1:
            dist.broadcast_object_list(run)
        self._run, self._step = run[0], None
        tokenizer = self._options.get("tokenizer", given.get("processing_class"))
        if tokenizer is not None and args.process_index == 0 and not self._only_adapter:
            self._tokenizer = tokenizers.tensors_of(tokenizer)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if state.global_step % self.every == 0:
            self._publish(args, given["model"], state.global_step, "step")

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            self._publish(args, given["model"], state.best_global_step, "best")
        elif self._step != state.global_step:
            self._publish(args, given["model"], state.global_step, "step")

    def _publish(self, args: Any, model: Any, step: int, kind: str) -> None:
        self._step = step
        options = {name: value for name, value in self._options.items() if name != "tokenizer"}
        options["attrs"] = {"step": str(step), **options.get("attrs", {})}
        if any(map(is_dtensor, model.state_dict().values())):
            tag = f"{self._run}-{kind}-{step}"
            options.update(tag=tag, writers=args.world_size, rank=args.process_index)
        elif args.process_index:  # Every rank has the same model.
            return
        if self._only_adapter:
            self.revision = publish_adapter(self.store, self.prefix, model, **options)
        else:
            self.revision = publish_with(self.store, self.prefix, model, self._tokenizer, **options)
