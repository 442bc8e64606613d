"""Building an ONNX graph in memory, and a single-threaded ONNX Runtime session for it."""

import os
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from earsift.arrays import FloatArray

INPUT_NAME = "input"

_OPSET_VERSION = 17
_IR_VERSION = 8
_FLOAT_TYPE = 1  # onnx.TensorProto.FLOAT
_PROVIDERS = ["CPUExecutionProvider"]


class GraphBuilder:
    """Builds a graph of float32 operators on the input `INPUT_NAME`. Tensors are referred to by name."""

    def __init__(self) -> None:
        model_class = _load_model_proto_class()
        self._model = model_class(ir_version=_IR_VERSION, opset_import=[{"version": _OPSET_VERSION}])

    def add_constant(self, array: FloatArray) -> str:
        """Add `array` as an initializer, and return its tensor name."""
        initializers = self._model.graph.initializer
        name = f"constant{len(initializers)}"
        raw_data = array.astype("<f4").tobytes()
        initializers.add(name=name, dims=array.shape, data_type=_FLOAT_TYPE, raw_data=raw_data)
        return name

    def add_node(self, operator: str, *inputs: str, **attributes: Sequence[int]) -> str:
        """Add an `operator` node, and return the name of its output tensor."""
        nodes = self._model.graph.node
        name = f"node{len(nodes)}"
        attribute_protos = [{"name": key, "type": "INTS", "ints": value} for key, value in attributes.items()]
        nodes.add(op_type=operator, input=inputs, output=[name], attribute=attribute_protos)
        return name

    def create_session(self, *output_names: str) -> Any:
        """Return an `onnxruntime.InferenceSession` whose outputs are the distinct `output_names`."""
        # The telemetry uploader and the device identifier are disabled only if this is set before import.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # in case the calling program imported onnxruntime first
        float_tensor = {"tensor_type": {"elem_type": _FLOAT_TYPE}}
        self._model.graph.input.add(name=INPUT_NAME, type=float_tensor)
        for name in dict.fromkeys(output_names):
            self._model.graph.output.add(name=name, type=float_tensor)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False  # it would cache an allocation plan for each input length
        return onnxruntime.InferenceSession(self._model.SerializeToString(), options, _PROVIDERS)


@cache
def _load_model_proto_class() -> Any:
    """Build `onnx.ModelProto` from its bundled descriptor, since importing `onnx` slows a short run."""
    from google.protobuf import descriptor_pool, message_factory

    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile((files("earsift") / "bundled" / "onnx.descriptor").read_bytes())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("onnx.ModelProto"))
