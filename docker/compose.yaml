# The server, Prometheus and Grafana. See docs/deployment.md.
#   docker compose -f docker/compose.yaml up
#   docker compose -f docker/compose.yaml --profile gpu up
name: ap2serve

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  logging: {driver: local} # it rotates, and the default does not

x-server: &server
  <<: *confined
  read_only: true
  tmpfs: ["/tmp:mode=1777"]
  ports: ["${AP2_PUBLISH:-127.0.0.1:8000}:8000"]
  volumes:
    - type: bind
      source: ${AP2_BUNDLES:-../model_zoo/pretrained/fashion-mnist}
      target: /models
      read_only: true
    - store:/store
  environment:
    # With no value, a variable is passed on only if it is set. An empty key stops the server.
    AP2_API_KEY:
    AP2_NO_AUTH:
    AP2_MAX_ERROR:
    AP2_STORE: # /store/review.db, or a PostgreSQL URL
    AP2_AUDIT_SHARE:
    AP2_MODELS: ${AP2_BUNDLES:+/models} # otherwise the image's built-in model, which needs no key
    AP2_DEFAULT_MODEL: ${AP2_DEFAULT_MODEL:-}
  stop_grace_period: 65s # above --timeout-s

services:
  server:
    <<: *server
    profiles: [cpu]
    image: ap2serve:0.2.0
    pull_policy: build
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}

  server-gpu:
    <<: *server
    profiles: [gpu]
    image: ap2serve:0.2.0-gpu
    pull_policy: build
    build: {context: .., dockerfile: docker/Dockerfile, target: gpu}
    networks:
      default: {aliases: [server]}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.13.4
    read_only: true
    tmpfs: ["/tmp:mode=1777"]
    # Prometheus reads a key only from a file. It gets the first of the server's keys.
    entrypoint:
      - sh
      - -c
      - >-
        printf %s "$${AP2_API_KEY%%,*}" > /tmp/scrape-key &&
        exec prometheus --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus
    environment:
      AP2_API_KEY:
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../deploy/chart/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.4.4
    environment:
      # Whoever reaches the port may look. There is no account, and so no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/ap2serve.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/ap2serve.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/ap2serve.yaml:ro
      - ../deploy/chart/monitoring/dashboard.json:/etc/grafana/dashboards/ap2serve.json:ro

volumes:
  prometheus:
  store:
