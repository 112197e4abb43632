"""`quant_method: modelopt`, which NVIDIA's Model Optimizer writes."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from model_engine.quantization.configs.base import LM_HEAD, NULL_IS_EMPTY, LibraryConfig, Names
from model_engine.quantization.methods.base import QuantizedMethod
from model_engine.quantization.methods.fp8 import Fp8


class ModelOptConfig(LibraryConfig):
    """fp8 with a scale for each matrix or each row."""

    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN"]
    # The same list of wildcards, as config.json and as hf_quant_config.json call it.
    ignore: Annotated[tuple[str, ...], NULL_IS_EMPTY] = ()
    exclude_modules: Annotated[tuple[str, ...], NULL_IS_EMPTY] = ()

    def methods_for(self, names: Names) -> Sequence[QuantizedMethod]:
        return [Fp8("weight_scale")]

    def skips(self, names: Names) -> bool:
        patterns = self.ignore + self.exclude_modules
        return LM_HEAD in names or any(fnmatchcase(name, pattern) for name in names for pattern in patterns)
