import pytest

# Each is built on the same code as another entry, on the same back end.
VARIANTS = {
    *("pool_sqrt", "pool_min", "pool_last", "pool_first", "pool_std", "pool_argmax", "shift_ahead"),
    *("attend", "attend_offset", "causal_conv", "function_reverse", "hostile_cell_reverse"),
    *("bidirectional", "gru_layer_norm", "lstm_peepholes_reverse_scan", "lstm_done_remat"),
    *("discounted_returns", "linear_attention_reverse", "linear_attention_reset_to"),
    *("lstm_scan", "lstm_done_scan", "gru_reset_scan", "lstm_native", "gru_paddle_reverse_native"),
    *("min_gru_reverse_scan", "min_gru_done_scan", "gru_shrink", "recurrent_dropout"),
    *("min_gru_reverse_associative", "min_gru_done_associative", "negative_sampling"),
    *("deltanet", "function_block", "gru_paddle_reverse_scan", "gru_reset_native"),
    *("mamba2_xla", "product_xla", "lstm_peepholes_reverse_native", "lstm_layer_norm_native"),
    *("min_gru_reverse_native", "min_gru_done_native", "min_gru_reset_to_native"),
    *("hostile_cell_native", "mamba_xla", "short_conv", "ctc_align", "context_conv_stride"),
    *("attention_cached_xla", "lstm_layer_norm_scan", "lstm_done_reset_to_native", "alternating"),
}
# Between them, they meet each transform by every route that an operation can take.
TRANSFORMED = {"pool_mean", "function_map", "attend_window", "lstm_done_native"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """``make test`` has the numerical core of each operation, and the other promises for a few."""
    for item in items:
        name = item.callspec.params.get("name") if hasattr(item, "callspec") else None
        if item.path.name == "test_promises.py" and name is not None:
            varies = {name, name.removesuffix("_xla")} & VARIANTS
            quick = not varies if item.get_closest_marker("core") else name in TRANSFORMED
            if not quick:
                item.add_marker("exhaustive")
