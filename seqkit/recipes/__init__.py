"""Complete training programs: what ``python -m seqkit`` runs."""
