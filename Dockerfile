# scripts/build_image.sh cpu|tpu|gpu IMAGE [arm64] builds one target. docs/launch.md says what has been checked.
FROM python:3.12-slim-bookworm AS base
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
RUN python -m venv /opt/venv && useradd --create-home --uid 1000 trainer
WORKDIR /opt/maxtext
# Only these decide the dependencies, so a change of the source reuses their layer.
COPY pyproject.toml constraints.txt ./
COPY scripts/dependencies.sh scripts/

FROM base AS wheel
COPY README.md ./
COPY configs configs
COPY src src
RUN pip wheel --no-deps --wheel-dir /opt/wheel .

FROM base AS cpu
RUN bash scripts/dependencies.sh
COPY --from=wheel /opt/wheel /opt/wheel
RUN pip install --no-deps /opt/wheel/*.whl
USER 1000
WORKDIR /home/trainer
CMD ["maxtext", "--help"]

FROM base AS tpu
RUN bash scripts/dependencies.sh tpu
COPY --from=wheel /opt/wheel /opt/wheel
RUN pip install --no-deps /opt/wheel/*.whl
# With its platform named, JAX fails if the chips do not start, and does not train on the CPU.
ENV JAX_PLATFORMS=tpu,cpu
USER 1000
WORKDIR /home/trainer
CMD ["maxtext", "--help"]

FROM base AS gpu-dependencies
# Debian's stable release keeps only its newest g++, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -r /var/lib/apt/lists/*
RUN bash scripts/dependencies.sh cuda
COPY scripts/build_te.sh scripts/
RUN bash scripts/build_te.sh /opt/venv

FROM base AS gpu
COPY --from=gpu-dependencies /opt/venv /opt/venv
COPY --from=wheel /opt/wheel /opt/wheel
RUN pip install --no-deps /opt/wheel/*.whl
# XPK replaces LD_LIBRARY_PATH, so the loader's own list has CUDA's libraries.
RUN printf '%s\n' /opt/venv/lib/python3.12/site-packages/nvidia/*/lib > /etc/ld.so.conf.d/cuda.conf && ldconfig
ENV JAX_PLATFORMS=cuda,cpu NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here when a pod starts, and on A100 nodes XPK does not name the folder.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
# On A3 High nodes, XPK mounts a folder of root's over /tmp.
ENV TMPDIR=/var/tmp
USER 1000
WORKDIR /home/trainer
CMD ["maxtext", "--help"]
