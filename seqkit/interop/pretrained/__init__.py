"""Published models, in the file format of Hugging Face's ``transformers``."""
