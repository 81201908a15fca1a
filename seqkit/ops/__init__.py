"""Operations on a batch of sequences."""
