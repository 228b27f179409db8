# An image for NVIDIA GPUs. It has not been built or run.
#
#   docker build -t oneflow-face .
#
# docs/distributed.md#containers has the command that runs it. PyTorch's wheels bring CUDA, cuDNN
# and NCCL, and the NVIDIA Container Toolkit brings the driver, so the base image needs none of them.
FROM python:3.11-slim-bookworm

ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility PIP_NO_CACHE_DIR=1

# Graph mode needs a compiler. Without libibverbs, NCCL falls back from InfiniBand to TCP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# cu126 runs on V100 to H200, with driver 525 or newer. For Blackwell, add --build-arg CUDA=cu129.
ARG CUDA=cu126
WORKDIR /opt/oneflow-face
COPY constraints.txt .
RUN pip install "$(grep '^torch==' constraints.txt)+${CUDA}" \
    --extra-index-url "https://download.pytorch.org/whl/${CUDA}"

COPY . .
RUN pip install --constraint constraints.txt ".[onnx,hub,heic,parquet,tensorboard]"

WORKDIR /job
CMD ["oneflow-face", "--help"]
