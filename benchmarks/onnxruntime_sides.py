"""ONNX Runtime's LSTM, which packs its weights once, when the session is made."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import seqkit as sk
from benchmarks.measure import Side, norms
from seqkit.kernels.native import cores


def _model(rnn: sk.StackedRNN, steps: int) -> bytes:
    def gates(array: np.ndarray) -> np.ndarray:
        i, f, g, o = np.split(np.asarray(array).T, 4)
        return np.concatenate([i, o, f, g])[None]

    nodes, weights = [], {"axis": np.array([1])}
    for n, cell in enumerate(rnn.cells):
        weights |= {f"w{n}": gates(cell.input_kernel), f"r{n}": gates(cell.recurrent_kernel)}
        weights[f"b{n}"] = np.hstack([gates(cell.bias), 0 * gates(cell.bias)])
        given = [f"{name}{n}" for name in "xwrb"]
        nodes += [helper.make_node("LSTM", given, [f"y{n}"], hidden_size=cell.hidden_size)]
        nodes += [helper.make_node("Squeeze", [f"y{n}", "axis"], [f"x{n + 1}"])]
    x, y = (
        helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, (steps, 1, None))
        for n in (0, len(rnn.cells))
    )
    constants = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "lstm", [x], [y], constants)
    opset = helper.make_opsetid("", 17)
    return helper.make_model(graph, opset_imports=[opset], ir_version=8).SerializeToString()


def lstm_side(rnn: sk.StackedRNN, values: np.ndarray) -> Side:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    # Its threads spin within a run, but would otherwise go on into the next side's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(_model(rnn, len(values)), options)
    given = {"x0": values[:, None]}
    return Side(
        "ONNX Runtime",
        lambda: session.run(None, given),
        len(values),
        norms(session.run(None, given)),
    )
