"""Which command checks which promises on which entry.

| Entry             | Values and gradients (``core``) | The other promises    |
| ----------------- | ------------------------------- | --------------------- |
| In ``SAMPLE``     | make test                       | make test             |
| An implementation | make test, unless it is slow    | make test-rest        |
| A variant         | make test-rest                  | make test-release     |

The ``core`` tests of an entry share one compiled program. Besides values and gradients they check
layouts, padding and isolation, which costs no further compilation.
"""

import re

import pytest

from tests.contract.entries import IN_THIS_FOLDER, VARIANTS

# Between them, these meet each transform by every route that an operation can take.
SAMPLE = {"pool_mean", "function_map", "attend_window", "lstm_done_native"}
# Like the accelerator forms, these compile slowly. `make test` has other tests of their code.
SLOW = {
    *("alternating", "attention_cached", "ctc_align", "ctc_beam_search", "deltanet"),
    *("function_block", "gru_shrink", "hostile_cell_native", "mamba", "mamba_xla", "mamba2"),
    *("short_conv", "linear_attention_channels_delta_done_xla", "lora_quantized"),
    *("attend_window_xla", "crf", "ctc_loss", "function", "lstm_done_reset_to_scan"),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        name = item.callspec.params.get("name") if hasattr(item, "callspec") else None
        if item.path.name != "test_promises.py" or name is None:
            continue
        is_core = item.get_closest_marker("core") is not None
        if name in SAMPLE:
            item.add_marker("any_jax")
        elif name in VARIANTS:
            item.add_marker("exhaustive" if is_core else "release")
        elif name in SLOW | IN_THIS_FOLDER or re.search("_accelerator|_cudnn", name) or not is_core:
            item.add_marker("exhaustive")
