"""A file for each recipe. Of the library they use only ``sk.*``, so each can be copied."""
