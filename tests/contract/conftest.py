import pytest

# Each has another entry of the same operation or cell, on the same back end, that takes every test.
VARIANTS = {
    *("pool_sqrt", "pool_min", "pool_last", "shift_ahead", "attend", "function_reverse"),
    *("bidirectional", "gru_layer_norm", "lstm_peepholes_reverse", "lstm_done_remat"),
    *("hostile_cell_reverse", "discounted_returns", "linear_attention_reverse"),
    *("lstm_scan", "lstm_done_scan", "gru_reset_scan", "lstm_native", "gru_paddle_reverse_native"),
    *("min_gru_reverse_scan", "min_gru_done_scan"),
    *("min_gru_reverse_associative", "min_gru_done_associative"),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """To save time, ``make test`` gives the variants only the tests of the numerical core."""
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if item.path.name == "test_promises.py" and params.get("name") in VARIANTS:
            item.add_marker("exhaustive")
