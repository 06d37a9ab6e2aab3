"""Running any graph on ONNX Runtime."""

from pathlib import Path

import onnx
import onnxruntime

from pipeline.concurrency import cores
from pipeline.errors import PipelineError

# Older versions, such as 1.18, merge YOLOv3-tiny's border of zeros into the pooling after it, which then ignores them.
_WRONG_OPTIMIZERS = {"Pad_Fusion"}


def open_session(
    model: onnx.ModelProto, threads: int | None = None, profile: Path | None = None
) -> onnxruntime.InferenceSession:
    """Load a model on the CPU.

    Args:
        model: any graph of standard operators.
        threads: how many work on one operator. The default is one for each core.
        profile: where to write ONNX Runtime's profile, as the start of a file name.

    Raises:
        PipelineError: if ONNX Runtime cannot load the model.
    """
    options = onnxruntime.SessionOptions()
    if profile:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile)
    options.intra_op_num_threads = threads or cores()
    options.log_severity_level = 4  # only fatal errors: the others come as exceptions
    # Compute Q/DQ graphs in float, as written: the integer kernels saturate on processors without VNNI.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    try:
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=_WRONG_OPTIMIZERS
        )
    except Exception as error:  # its exception classes share no base
        raise PipelineError(f"ONNX Runtime cannot load the model ({error}). Export it again.") from error
