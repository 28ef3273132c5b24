"""Finds the code for a model. `replica/model_config/families.py` reads its config."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from replica.model_config.spec import ModelSpec
from replica.worker.layers.tensor_parallel import Shard
from replica.worker.models.decoder import Decoder
from replica.worker.models.gemma import Gemma
from replica.worker.models.gemma4 import Gemma4
from replica.worker.models.gpt_oss import GptOss
from replica.worker.models.granite import Granite, GraniteMoe
from replica.worker.models.llama import Llama
from replica.worker.models.mistral import Ministral3, Mixtral
from replica.worker.models.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from replica.worker.models.qwen3_moe import Qwen3Moe
from replica.worker.weights.loader import Loader
from warmroute_kernels.interface import Kernels

if TYPE_CHECKING:
    from replica.worker.models.transformers_backend import TransformersDecoder

MODELS: dict[str, Callable[[Loader], Decoder]] = {
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
    "ministral3": Ministral3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "mixtral": Mixtral,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "gemma2": Gemma,
    "gemma3_text": Gemma,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4,
    "gpt_oss": GptOss,
}


def load_model(spec: ModelSpec, kernels: Kernels, shard: Shard) -> "Decoder | TransformersDecoder":
    if spec.architecture.transformers_backend:
        # Imported here, because transformers is slow to load.
        from replica.worker.models.transformers_backend import TransformersDecoder

        return TransformersDecoder(spec, kernels)
    load = Loader(spec, kernels, shard)
    model = MODELS[spec.architecture.model_type](load)
    load.checkpoint.check_all_loaded()
    return model
