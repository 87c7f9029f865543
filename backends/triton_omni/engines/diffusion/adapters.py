"""LoRA adapters: all are loaded at the start, and a batch switches on the ones that it asked for."""

from collections.abc import Mapping, Sequence
from typing import Any

from triton_omni.engines.hub import fetch_adapter
from triton_omni.protocol.diffusion import Lora
from triton_omni.protocol.errors import SetupError, invalid
from triton_omni.protocol.params import unknown


class Adapters:
    def __init__(self, pipeline: Any, sources: Mapping[str, str]) -> None:
        self._pipeline = pipeline
        # PEFT makes a name part of its modules' paths, where a dot, or a name like "weight", breaks it.
        self._names = {name: f"adapter{number}" for number, name in enumerate(sources)}
        self.active: Sequence[Lora] = ()
        if sources and not hasattr(pipeline, "load_lora_weights"):
            raise SetupError(f"loras: a {type(pipeline).__name__} takes none")
        for name, source in sources.items():
            file = fetch_adapter(source)
            try:
                pipeline.load_lora_weights(file.parent, weight_name=file.name, adapter_name=self._names[name])
                if not any(self._names[name] in each for each in pipeline.get_list_adapters().values()):
                    raise ValueError("none of its tensors is for this model")
            except Exception as error:
                raise SetupError(f"loras: {name} does not fit ({' '.join(str(error).split())})") from error
        if sources:
            pipeline.disable_lora()

    def check(self, loras: Sequence[Lora]) -> None:
        for lora in loras:
            if lora.name not in self._names:
                raise invalid(f"loras: {unknown('adapter', lora.name, self._names)}")
        if len({lora.name for lora in loras}) < len(loras):
            raise invalid("loras: an adapter is named twice")

    def select(self, loras: Sequence[Lora]) -> None:
        if loras == self.active:
            return
        if loras:
            self._pipeline.enable_lora()
            self._pipeline.set_adapters([self._names[each.name] for each in loras], [e.scale for e in loras])
        else:
            self._pipeline.disable_lora()
        self.active = loras
