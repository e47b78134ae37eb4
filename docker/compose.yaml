# The laptop config with its monitoring: ROLLOUT_SERVICE_TOKEN=... docker compose -f docker/compose.yaml up
name: rollout-service

services:
  rollouts:
    build: {context: .., dockerfile: docker/cpu.Dockerfile}
    environment:
      ROLLOUT_SERVICE_TOKEN: ${ROLLOUT_SERVICE_TOKEN:?set it to a secret, for the service and the trainer}
      HF_HOME: /mnt/rollouts/huggingface
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["rollouts:/mnt/rollouts"]
    shm_size: 2gb  # Ray's object store
    init: true
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8080/health')"]
      start_period: 20m

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["../deploy/prometheus:/etc/prometheus:ro"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../deploy/grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ../deploy/grafana/dashboard.json:/etc/grafana/dashboard.json:ro

volumes:
  rollouts:
