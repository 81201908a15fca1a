"""llama.cpp, through the C interface of llama-cpp-python, on GGUF files that ``gguf`` writes.

Prebuilt packages can be several times slower than a build for the CPU at hand, so install it with
``pip install gguf llama-cpp-python --no-binary llama-cpp-python``.
"""

import ctypes
import tempfile
import timeit
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as api
import numpy as np

from benchmarks.measure import Side
from seqkit.kernels.native import cores

_CAPACITY = 512
_SILENT = api.llama_log_callback(lambda level, text, data: None)
api.llama_log_set(_SILENT, None)
api.llama_backend_init()


def write_gguf(model: Any, kind: str, path: Path) -> None:
    """Writes a tied Llama of ``transformers``, with every matrix in the GGML type ``kind``."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent dimensions.
            halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        data = gguf.quants.quantize(weight, stored)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Model:
    """A loaded model, with one context that uses flash attention and one that does not."""

    def __init__(self, model: Any, kind: str) -> None:
        self.vocabulary = model.config.vocab_size
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(model, kind, path := Path(folder, "model.gguf"))
            loaded = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not loaded:
            raise RuntimeError("llama.cpp cannot load the GGUF file.")
        self.contexts = []
        for flash in (api.LLAMA_FLASH_ATTN_TYPE_ENABLED, api.LLAMA_FLASH_ATTN_TYPE_DISABLED):
            options = api.llama_context_default_params()
            options.n_ctx = options.n_batch = options.n_ubatch = _CAPACITY
            options.n_threads = options.n_threads_batch = cores()
            options.flash_attn_type = flash
            self.contexts.append(api.llama_init_from_model(loaded, options))
        weakref.finalize(self, _free, loaded, self.contexts)

    def side(self, prompt: Sequence[int], new_tokens: int, tokens: int, tolerance: float) -> Side:
        """Greedy generation in the faster context. Its numbers are of the prompt's last logits."""

        def generating(context: Any) -> Callable[[], np.ndarray]:
            def run() -> np.ndarray:
                api.llama_memory_clear(api.llama_get_memory(context), False)
                logits = self._logits(context, prompt)
                first = logits.copy()
                for _ in range(new_tokens - 1):
                    logits = self._logits(context, [int(logits.argmax())])
                return first

            return run

        runs = map(generating, self.contexts)
        run = min(runs, key=lambda run: min(timeit.repeat(run, number=1, repeat=2)))
        return Side("llama.cpp", run, tokens, [float(np.linalg.norm(run()))], tolerance)

    def _logits(self, context: Any, tokens: Sequence[int]) -> np.ndarray:
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        if status := api.llama_decode(context, api.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError(f"llama_decode returned {status}.")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(context, -1), (self.vocabulary,))


def _free(model: Any, contexts: Sequence[Any]) -> None:
    for context in contexts:
        api.llama_free(context)
    api.llama_model_free(model)
