"""What a kernel of any operation needs: the choice, the wrapper, and the C++ libraries."""
