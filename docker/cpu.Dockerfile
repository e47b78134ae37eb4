# The service with the transformers engine. From the repository's root: docker build -f docker/cpu.Dockerfile .
FROM python:3.11-slim

RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/source
COPY pyproject.toml README.md deploy/constraints.txt ./
COPY rollout_service rollout_service
RUN pip install --no-cache-dir --constraint constraints.txt .

RUN useradd --create-home --uid 1000 rollout && install -d -o rollout /mnt/rollouts
USER 1000
WORKDIR /home/rollout
COPY configs configs
EXPOSE 8080
ENTRYPOINT ["rollout-service"]
CMD ["run", "configs/laptop.yaml", "http.host=0.0.0.0", "run_dir=/mnt/rollouts/run"]
