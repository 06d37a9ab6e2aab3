# CUDA's libraries and TensorRT come as wheels, and NVIDIA's container runtime brings the driver.
FROM python:3.12-slim
# `video` lets the runtime bring NVDEC too.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
ARG EXTRAS=export,gpu,serve

WORKDIR /src
COPY README.md pyproject.toml setup.cfg setup.py ./
COPY pipeline pipeline
RUN python -m pip install --no-cache-dir ".[$EXTRAS]"

WORKDIR /data
ENTRYPOINT ["pipeline"]
