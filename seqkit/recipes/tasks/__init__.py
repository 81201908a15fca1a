"""One file for each recipe. They use the library only through ``sk.*``, so are easy to copy."""
