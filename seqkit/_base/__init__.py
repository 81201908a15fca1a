"""Array helpers and argument checks that know nothing of sequences."""
