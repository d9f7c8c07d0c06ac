# Any Debian or Ubuntu image whose python3 is 3.11 or newer.
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS python
# Debian withdraws a version once it is patched, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/leaveout
ENV PATH=/opt/leaveout/bin:$PATH

# cuda or cpu. torch brings the CUDA libraries, and the host brings the driver.
ARG DEVICE=cuda
# Another CUDA build than PyPI's, such as cu126 for a driver older than 580.
ARG CUDA=""
ARG TORCH=2.13.0
ARG CPU_INDEX=https://download.pytorch.org/whl/cpu
ARG CUDA_INDEX=https://download.pytorch.org/whl/$CUDA
RUN case "$DEVICE:$CUDA" in \
        cuda:) pip install --no-cache-dir "torch==$TORCH" ;; \
        cuda:cu[0-9]*) pip install --no-cache-dir --extra-index-url "$CUDA_INDEX" "torch==$TORCH+$CUDA" ;; \
        cpu:) pip install --no-cache-dir --extra-index-url "$CPU_INDEX" "torch==$TORCH+cpu" ;; \
        *) echo "DEVICE must be cuda or cpu; CUDA is like cu126, and only for cuda" >&2; exit 1 ;; \
    esac

WORKDIR /src
COPY pyproject.toml README.md ./
COPY client client
COPY server server
# pyproject.toml holds the versions.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ".[server]"

FROM python
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp leaveout \
    && install -d -m 700 -o leaveout -g leaveout /var/lib/leaveout
COPY --from=build /opt/leaveout /opt/leaveout
COPY deploy/probe.py /usr/local/bin/leaveout-probe
# torch looks up the user's name and writes under HOME, whichever uid runs it. Its Triton kernels need a C compiler.
# GKE mounts the driver at /usr/local/nvidia, and leaves it to the image to look there.
ENV PATH=/opt/leaveout/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    HOME=/tmp \
    USER=leaveout \
    TORCH_DISABLE_NATIVE_JIT=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LEAVEOUT_LISTEN=0.0.0.0:50051 \
    LEAVEOUT_METRICS=0.0.0.0:9464 \
    LEAVEOUT_STORE=/var/lib/leaveout/store
USER 10001:10001
# The second is for what Redis cannot take.
VOLUME /var/lib/leaveout /var/tmp
EXPOSE 50051 9464
ENTRYPOINT ["leaveout"]
CMD ["serve"]
