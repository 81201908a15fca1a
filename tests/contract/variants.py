"""Which entries of the contract suite only vary another entry's options.

An entry that is not listed as a variant counts as an implementation, and CI checks every promise
on it. Each public function and layer has such an entry, and so does each back end.
"""

# Each implementation, and the entries that run the same code on the same back ends.
_FAMILIES = {
    "pool_mean": "pool_sum pool_sqrt",
    "pool_max": "pool_min pool_argmax",
    "pool_last": "pool_first",
    "pool_var_where": "pool_std",
    "shift": "shift_ahead",
    "context_conv": "context_conv_stride",
    "nce": "negative_sampling",
    "attend_window": "attend attend_offset",
    "attend_window_xla": "attend_xla attend_offset_xla",
    "attend_window_accelerator": "attend_accelerator attend_offset_accelerator",
    "attend_window_cudnn": "attend_cudnn",
    "causal_conv_done": "causal_conv",
    "causal_conv_done_xla": "causal_conv_xla",
    "linear_attention_channels_delta_done": "linear_attention_reverse linear_attention_reset_to",
    "linear_attention_channels_delta_done_xla": """
        linear_attention_reverse_xla linear_attention_reset_to_xla""",
    # The layer's own code is checked with the kernels, and the back ends by the entries above.
    "attention_cached": "attention_cached_xla attention_cached_accelerator",
    "mamba2": "mamba2_xla mamba2_accelerator",
    "linear_recurrence": "discounted_returns",
    "function": "function_reverse",
    "alternating": "bidirectional recurrent_dropout",
    "lstm_done_reset_to_scan": """
        lstm_scan lstm_done_scan lstm_peepholes_reverse_scan lstm_layer_norm_scan
        lstm_done_remat min_gru_reset_to_scan min_gru_reverse_scan min_gru_done_scan
        hostile_cell_scan hostile_cell_reverse""",
    "gru_shrink": "gru_reset_scan gru_paddle_reverse_scan gru_layer_norm",
    "min_gru_reset_to_associative": "min_gru_reverse_associative min_gru_done_associative",
    # The kernel that is written by hand, and then the one that runs a compiled step.
    "lstm_done_native": "lstm_native gru_reset_native",
    "hostile_cell_native": """
        lstm_done_reset_to_native lstm_peepholes_reverse_native lstm_layer_norm_native
        gru_paddle_reverse_native min_gru_reset_to_native min_gru_reverse_native
        min_gru_done_native""",
}
VARIANTS = {variant: main for main, names in _FAMILIES.items() for variant in names.split()}
