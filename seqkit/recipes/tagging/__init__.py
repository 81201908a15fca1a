"""What the tag recipe does on the host: its splits, tag schemes and batches."""
