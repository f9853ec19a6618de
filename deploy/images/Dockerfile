# Build from the repository's root, with --target site-cpu, site-cuda, coordinator or full.
# CROSSMIX_ROLE selects a role's dependency group in pyproject.toml.
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/crossmix \
    && useradd --uid 10001 --user-group --home-dir /state --shell /usr/sbin/nologin crossmix \
    && install -d -o crossmix -g crossmix -m 700 /state
# Compiled GPU kernels are cached on the volume, since a tmpfs may forbid running them.
ENV PATH=/opt/crossmix/bin:$PATH \
    HOME=/state \
    PIP_NO_CACHE_DIR=1 \
    PYTHONSAFEPATH=1 \
    TORCHINDUCTOR_CACHE_DIR=/state/.cache/inductor \
    TRITON_CACHE_DIR=/state/.cache/triton \
    CROSSMIX_LOG_FORMAT=json \
    CROSSMIX_SITE_HOME=/state/site \
    CROSSMIX_COORDINATOR_HOME=/state/coordinator
COPY constraints.txt /src/
COPY deploy/images/enrol /usr/local/bin/
RUN chmod 755 /usr/local/bin/enrol
WORKDIR /state
ENTRYPOINT ["tini", "--"]

FROM python AS cpu
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install -c /src/constraints.txt --no-deps --index-url "$TORCH_CPU_INDEX" torch

# Every command, including demo, simulate, explain, export and compare.
FROM cpu AS full
COPY . /src
RUN pip install -c /src/constraints.txt /src
ENV CROSSMIX_DEVICE=cpu
USER 10001:10001
VOLUME /state
CMD ["crossmix", "--help"]

FROM cpu AS site-cpu
COPY . /src
RUN CROSSMIX_ROLE=site pip install -c /src/constraints.txt /src
ENV CROSSMIX_DATA=/scans CROSSMIX_DEVICE=cpu
USER 10001:10001
VOLUME /state
HEALTHCHECK --interval=30s --timeout=25s --start-period=2m CMD ["crossmix", "site", "health"]
CMD ["crossmix", "site", "run"]

FROM cpu AS coordinator
RUN apt-get update \
    && apt-get install -y --no-install-recommends nginx-light \
    && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN CROSSMIX_ROLE=coordinator pip install -c /src/constraints.txt /src
ENV CROSSMIX_DEVICE=cpu
USER 10001:10001
VOLUME /state
EXPOSE 8443
HEALTHCHECK --interval=30s --timeout=25s --start-period=2m CMD ["crossmix", "coordinator", "health"]
CMD ["crossmix", "coordinator", "serve"]

# PyPI's torch brings its own CUDA libraries, and the host provides the driver. torch.compile needs a compiler.
FROM python AS site-cuda
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ python3-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install -c /src/constraints.txt torch
COPY . /src
RUN CROSSMIX_ROLE=site pip install -c /src/constraints.txt /src
ENV CROSSMIX_DATA=/scans CROSSMIX_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
VOLUME /state
HEALTHCHECK --interval=30s --timeout=25s --start-period=2m CMD ["crossmix", "site", "health"]
CMD ["crossmix", "site", "run"]
