# From the repository's root: docker build -f deploy/Dockerfile [--build-arg ACCELERATOR=cuda] .
FROM python:3.11-slim-bookworm AS build
# ACCELERATOR is tpu or cuda. The CUDA libraries come as wheels, so both use the same base image.
ARG ACCELERATOR=tpu
WORKDIR /source
COPY deploy/requirements-${ACCELERATOR}.txt requirements.txt
RUN python -m venv /opt/tpu-serve && /opt/tpu-serve/bin/pip install --no-cache-dir --no-deps -r requirements.txt
COPY pyproject.toml README.md ./
COPY tpu_serve tpu_serve
RUN /opt/tpu-serve/bin/pip install --no-cache-dir --no-deps . && /opt/tpu-serve/bin/pip check

FROM python:3.11-slim-bookworm
COPY --from=build /opt/tpu-serve /opt/tpu-serve
ENV PATH=/opt/tpu-serve/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1
# GKE mounts the NVIDIA driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 65532:65532
EXPOSE 8000 50051
ENTRYPOINT ["tpu-serve"]
