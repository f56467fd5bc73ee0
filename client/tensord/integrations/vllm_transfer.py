"""A back end for vLLM's own update routes: `--weight-transfer-config '{"backend": "tensord"}'`.

The trainer publishes a version, and names it in `/update_weights`. The whole update happens in that
call, so a version that is refused leaves the model as it was.
"""

import copy
from dataclasses import dataclass

from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader import reload

from tensord import InvalidArgument
from tensord._requests import refuse
from tensord.integrations.vllm import TensordLoader, Weights


@dataclass
class InitInfo(base.WeightTransferInitInfo):  # type: ignore[misc]
    prefix: str | None = None
    address: str | None = None


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    prefix: str | None = None
    revision: int | None = None  # By default the newest.


class Transfer(base.WeightTransferEngine):  # type: ignore[misc]
    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    _defaults = InitInfo()

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self._defaults = init_info

    def receive_weights(self, update_info: UpdateInfo) -> None:
        load_config, revision = copy.copy(self.vllm_config.load_config), update_info.revision
        is_ours = load_config.load_format == "tensord"
        extra = dict(load_config.model_loader_extra_config or {}) if is_ours else {}
        if not (prefix := update_info.prefix or self._defaults.prefix or extra.get("prefix")):
            raise InvalidArgument('give "prefix" in init_info or in update_info')
        if revision is not None and (type(revision) is not int or revision < 1):
            raise InvalidArgument(f"a revision is what publish returns, not {revision!r:.80}")
        if self._defaults.address:
            extra["address"] = self._defaults.address
        load_config.model_loader_extra_config = extra
        named = copy.copy(self.model_config)
        named.model = f"tensord:{prefix}" + (f"@{revision}" if revision else "")
        TensordLoader(load_config).update(named, self.model, self._load)

    def _load(self, weights: Weights) -> None:
        model, config = self.model, self.model_config
        expected = [name.replace(".base_layer.", ".") for name, _ in model.named_parameters()]
        if hasattr(reload, "start_reload"):
            reload.start_reload(model)
            loaded = model.load_weights(weights)
            reload.finish_reload(model, config, self.device)
        else:  # Before vLLM 0.35.
            reload.initialize_layerwise_reload(model)
            loaded = model.load_weights(weights)
            reload.finalize_layerwise_reload(model, config)
        if config.quantization is None and loaded is not None:  # As vLLM checks its first load.
            missing = [name for name in expected if name not in loaded]
            refuse(missing, "got no weight, so the model is a mix of two; send a whole version")

    def start_weight_update(self) -> None:
        """Does nothing, since the model must stay whole until its next version has been checked."""

    def finish_weight_update(self) -> None:
        """Does nothing, since `receive_weights` has finished the update."""

    def shutdown(self) -> None:
        """Does nothing, since the model's version stays open for as long as the model lives."""
