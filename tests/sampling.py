"""Tests of which CI runs only a part. `make test-release` runs the remainder.

They are listed in one place so that CI's time can be budgeted. Their cases in `make test` are not
affected, and a test that is not listed runs in full.
"""

# Long sweeps over seeds, shapes or options of the same code. CI runs every third exhaustive case.
SWEEPS = {
    "test_a_flax_cell_runs_as_it_is_and_converted",
    "test_a_gradient_is_the_same_when_it_is_the_only_one_asked_for",
    "test_a_random_step_gives_what_the_scan_gives",
    "test_a_transform_gives_what_it_gives_with_the_scan",
    "test_any_decay_and_a_beta_of_two",
    "test_any_layout_of_any_size_gives_what_a_loop_does",
    "test_crf_decoding",
    "test_downsampling_in_any_layout",
    "test_dynamic_gru",
    "test_dynamic_lstm",
    "test_dynamic_rnn",
    "test_gru_unit",
    "test_linear_chain_crf",
    "test_lm_continues_a_prompt",
    "test_lm_learns_a_fixed_cycle",
    "test_nce",
    "test_rank_table_and_the_split_into_steps",
    "test_rows_that_are_always_read_get_the_dense_result_and_others_stay",
    "test_sequence_pool",
}
# Long training runs, a download, and a wait for a timeout. CI runs none of their exhaustive cases.
LONG = {
    "test_a_stage_that_hangs_or_faults_costs_no_other",
    "test_the_published_weights_of_smollm2",
    "test_training_recovers_a_known_distribution",
}


def is_left_out(name, index):
    """Whether CI leaves out the exhaustive case of that test which has that index."""
    return name in LONG or (name in SWEEPS and index % 3 != 0)
