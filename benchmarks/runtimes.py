"""The runtimes that a user would export a model to: ONNX Runtime and OpenVINO."""

import os
import sys

import torch


def import_all():
    """Both runtimes, with their telemetry off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None
    import onnxruntime as ort
    import openvino as ov

    ort.disable_telemetry_events()
    return ort, ov


def onnxruntime(path, _):
    ort, _ = import_all()
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # spin within a call only
    session = ort.InferenceSession(path, settings, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


def openvino(path, dtype, **more):
    _, ov = import_all()
    settings = {
        "INFERENCE_PRECISION_HINT": {torch.float32: "f32", torch.bfloat16: "bf16"}[dtype],
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    request = ov.Core().compile_model(path, "CPU", settings | more).create_infer_request()
    return lambda x: torch.from_numpy(request.infer([x.numpy()], share_outputs=True)[0])


RUNTIMES = {"onnxruntime": onnxruntime, "openvino": openvino}


def varying(inputs):
    """The `dynamic_shapes` of an export that takes each of these."""
    axes = [axis for axis in range(inputs[0].dim()) if len({x.size(axis) for x in inputs}) > 1]
    return (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),) if axes else None


def export(model, inputs, folder):
    path = os.path.join(folder, "model.onnx")
    torch.onnx.export(model, (inputs[0],), path, dynamic_shapes=varying(inputs), verbose=False)
    return path
