from seqkit.layers.state_space import MatrixState  # noqa: F401
