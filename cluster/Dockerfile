# From the repository's root:
#   docker build -f cluster/Dockerfile -t registry.example.com/distmono:0.1.0 .
# PyPI's torch brings its own CUDA libraries, so a node needs only the NVIDIA driver.
FROM python:3.11-slim

# KubeRay's probes use wget; the VM launcher uses rsync and ssh; Triton builds its launchers with gcc.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget rsync openssh-client procps gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /src/
COPY distmono /src/distmono
RUN pip install --no-cache-dir /src "ray==2.61.0" boto3 && rm -rf /src

RUN useradd --create-home --uid 1000 ray
USER ray
WORKDIR /home/ray
COPY jobs jobs
ENV RAY_USAGE_STATS_ENABLED=0
