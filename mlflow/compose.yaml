# The tracking server and its database. README.md lists the variables, which go in a file named .env here.
name: branchwise-mlflow

services:
  postgres:
    image: postgres:17.6
    restart: unless-stopped
    environment:
      POSTGRES_DB: mlflow
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${PGPASSWORD:?}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 5s

  mlflow:
    build: {context: .., target: tracking}
    image: branchwise-mlflow:0.1.0
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      PGHOST: postgres
      PGDATABASE: mlflow
      PGUSER: mlflow
      PGPASSWORD: ${PGPASSWORD:?}
      MLFLOW_HOST: 0.0.0.0
      MLFLOW_ARTIFACTS_DESTINATION: ${MLFLOW_ARTIFACTS_DESTINATION:?}
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_AUTH_ADMIN_PASSWORD:?}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_FLASK_SERVER_SECRET_KEY:?}
      # Passed on only where they are set.
      MLFLOW_SERVER_ALLOWED_HOSTS:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_DEFAULT_REGION:
      AWS_ENDPOINT_URL:
    ports: ["${PUBLISH_ON:-127.0.0.1}:5000:5000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]
      interval: 10s
      start_period: 2m

  accounts:
    image: branchwise-mlflow:0.1.0
    pull_policy: never
    command: [python, /opt/accounts.py]
    network_mode: service:mlflow
    depends_on:
      mlflow: {condition: service_healthy}
    environment:
      MLFLOW_TRACKING_URI: http://127.0.0.1:5000
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_AUTH_ADMIN_PASSWORD:?}
      MLFLOW_TRAINER_PASSWORD: ${MLFLOW_TRAINER_PASSWORD:?}
      MLFLOW_READER_PASSWORD: ${MLFLOW_READER_PASSWORD:?}

volumes:
  database:
