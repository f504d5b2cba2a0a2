# From the top of the checkout:
#   docker build --file launch/Dockerfile --build-arg ACCELERATOR=cuda13 --tag IMAGE .
FROM python:3.14-slim

# cuda13, cuda12, tpu or cpu. JAX's CUDA builds bring their own libraries, and need only the node's driver.
ARG ACCELERATOR=cuda13

WORKDIR /opt/plm/code
COPY .python-version README.md constraints.txt pyproject.toml ./
COPY configs configs
COPY launch launch
COPY plm_jax plm_jax
RUN PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 launch/install.sh /opt/plm/venv "$ACCELERATOR"

# GKE mounts the NVIDIA driver under /usr/local/nvidia.
ENV PATH=/opt/plm/venv/bin:$PATH LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PYTHONUNBUFFERED=1
CMD ["plm", "doctor"]
