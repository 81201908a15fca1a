"""Host-side data preparation for the tag recipe: splits, tag schemes and batches."""
