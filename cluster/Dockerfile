# From the repository's root:
#   docker build -f cluster/Dockerfile -t registry.example.com/distmono:0.1.0 .
# PyPI's torch brings its own CUDA 13 libraries, so a node needs only an NVIDIA driver, 580 or later.
FROM python:3.11-slim

# KubeRay's probes use wget, the VM launcher uses rsync and ssh, and Triton a C compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget rsync openssh-client procps gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY distmono /src/distmono
# distmono/job/examples is a link to this folder.
COPY jobs /src/jobs
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src boto3 && rm -rf /src

# The VM launcher's files belong to the machine's first user, whose number this is.
RUN useradd --create-home --uid 1000 ray
USER ray
WORKDIR /home/ray
COPY jobs jobs
# NVIDIA_VISIBLE_DEVICES is left unset, since "all" would give a pod GPUs that it did not ask for.
ENV RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver's libraries and programs here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
