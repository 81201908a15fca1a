"""What every operation's kernels share: back end selection, JAX transforms and C++ loading."""
