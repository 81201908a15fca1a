"""The chunked forms of linear attention in ``transformers``, each at its fastest chunk size."""

import numpy as np
import torch
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from benchmarks.measure import Side
from benchmarks.setting import on_cpu
from benchmarks.torch_sides import DEVICE, finished


def side(steps: dict[str, np.ndarray], lengths: np.ndarray) -> Side:
    """The steps are padded on the right with zeros, where the outputs are then zero too."""
    given = {n: torch.tensor(steps[n], device=DEVICE, requires_grad=True) for n in sorted(steps)}
    q, k, v, g = (given[name] for name in ("queries", "keys", "values", "log_decay"))

    if "beta" not in given:
        # Mamba's step size is both the decay and a factor of the values. So that it has no work
        # to undo, it gets other inputs of the same shapes, and its results are not compared.
        rates = -torch.ones(g.shape[-1], device=DEVICE)
        g.data.neg_()

    def layer() -> torch.Tensor:
        if "beta" not in given:
            return mamba2_chunk_scan(v, g, rates, k, q, 64)
        if g.ndim == 3:
            return torch_chunk_gated_delta_rule(q, k, v, g, given["beta"], 64)[0]
        return chunk_kimi_delta_attention(q, k, v, g, given["beta"], 16)[0]

    def step() -> list[torch.Tensor]:
        loss = layer().square().sum()
        return [loss, *torch.autograd.grad(loss, list(given.values()))]

    numbers = [tensor.detach().double().norm().item() for tensor in step()]
    tolerance = 1e-3 if on_cpu() else 1e-2
    return Side(
        "transformers",
        finished(step),
        int(lengths.sum()),
        numbers if "beta" in given else None,
        tolerance,
    )
