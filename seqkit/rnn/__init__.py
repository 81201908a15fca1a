"""Recurrences: ``dynamic_rnn`` with its cells, linear attention and the selective scan.

``dynamic_rnn`` has the same parts as the other operations. Its back ends are large, so they have a
folder of their own:

    dynamic.py              The entry point
    arguments.py            Its argument checks
    context.py              Hoists the work on a cell's context out of the loop
    backends/__init__.py    The list of back ends
    backends/call.py        What a back end is given
    backends/graph.py       A step as a dataflow graph, for hoisting and compiling
    backends/scan/          The definition, in plain JAX
    backends/native/        The C++ kernels, for a CPU
    backends/fused/         The persistent kernel, for a Hopper GPU
    backends/associative.py A parallel scan, for cells that are linear in their state
"""
