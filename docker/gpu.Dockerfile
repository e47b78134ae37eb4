# The service with SGLang, for every pod of a RayJob. From the repository's root: docker build -f docker/gpu.Dockerfile .
# SGLang compiles kernels when it starts, so it needs the image with nvcc, of the CUDA that its torch is built for.
FROM nvidia/cuda:13.2.1-devel-ubuntu24.04

# wget is for KubeRay's probes.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap libnuma1 python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

# SGLang pins torch and transformers, so it has an environment of its own.
RUN python3 -m venv /opt/sglang && /opt/sglang/bin/pip install --no-cache-dir sglang==1.0.1
RUN python3 -m venv /opt/service
ENV PATH=/opt/service/bin:$PATH ROLLOUT_SGLANG_PYTHON=/opt/sglang/bin/python

WORKDIR /opt/source
COPY pyproject.toml README.md deploy/constraints.txt ./
COPY rollout_service rollout_service
# NCCL cannot broadcast between two of its versions, so the service gets SGLang's build of torch.
RUN sed --in-place '/^torch==/d' constraints.txt \
    && /opt/sglang/bin/pip freeze | grep --extended-regexp '^(torch|nvidia-nccl-cu[0-9]+)==' >> constraints.txt \
    && pip install --no-cache-dir --constraint constraints.txt .

# Ubuntu's image has this user.
USER 1000
WORKDIR /home/ubuntu
EXPOSE 8080
CMD ["rollout-service", "--help"]
