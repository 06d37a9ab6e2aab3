"""Running any graph on ONNX Runtime."""

from pathlib import Path

import onnx
import onnxruntime

from pipeline.concurrency import cores
from pipeline.errors import PipelineError


def open_session(
    model: onnx.ModelProto, threads: int | None = None, profile: Path | None = None
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    options.intra_op_num_threads = threads or cores()
    options.log_severity_level = 4
    # Compute Q/DQ graphs in float, as written: the integer kernels saturate on processors without VNNI.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:  # its exception classes share no base
        raise PipelineError(f"ONNX Runtime cannot load the model ({error}). Export it again.") from error
