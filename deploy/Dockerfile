# From the repository's root: docker build -f deploy/Dockerfile --target gpu -t relgraph:0.3.0 .
FROM python:3.15-slim-trixie AS base
ENV PATH=/opt/relgraph/bin:$PATH

FROM base AS tools
WORKDIR /source
# The dependencies have their own layer, which stays cached when the code changes.
COPY pyproject.toml .
RUN pip install --no-cache-dir uv==0.14.1 && python -m venv /opt/relgraph
ENV VIRTUAL_ENV=/opt/relgraph UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
# An alternative package index for the torch wheel, such as a mirror.
ARG TORCH_INDEX=""
RUN [ -z "$TORCH_INDEX" ] || uv pip install --default-index "$TORCH_INDEX" torch

FROM tools AS build-cpu
RUN uv pip install --torch-backend cpu --requirements pyproject.toml
COPY . .
RUN uv pip install --no-deps .

FROM tools AS build-gpu
# The default torch wheel includes CUDA and Triton.
RUN uv pip install --requirements pyproject.toml
COPY . .
RUN uv pip install --no-deps .

FROM base AS runtime
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp relgraph \
    && install -d -o relgraph -g relgraph /state /data
# On this address the server starts only with TLS and credentials, or with an explicit --insecure.
# numba's cache is on the state volume, so only the first start has to compile.
ENV RELGRAPH_HOST=0.0.0.0 \
    RELGRAPH_METRICS_HOST=0.0.0.0 \
    RELGRAPH_STORE=/store \
    RELGRAPH_STATE_DIR=/state \
    NUMBA_CACHE_DIR=/state/compiled \
    HOME=/tmp
WORKDIR /data
EXPOSE 50051 9464
HEALTHCHECK --interval=10s --start-period=10m CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9464); c.request('GET', '/readyz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["relgraph"]
CMD ["serve"]

FROM runtime AS cpu
COPY --from=build-cpu /opt/relgraph /opt/relgraph
USER 10001:10001

FROM runtime AS gpu
COPY --from=build-gpu /opt/relgraph /opt/relgraph
# Triton compiles a launcher in C when it first runs a kernel. Debian drops old versions, so pins would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
USER 10001:10001
# Without a GPU, the container must fail rather than silently fall back to the CPU.
ENV RELGRAPH_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
