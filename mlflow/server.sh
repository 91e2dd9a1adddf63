#!/usr/bin/env bash
# Starts a tracking server that needs credentials. README.md lists the variables.
# Secrets stay in the environment: a command line is visible to every user of the machine.
set -euo pipefail
: "${PGDATABASE:?Name a PostgreSQL database, and set PGHOST, PGUSER and PGPASSWORD.}"
: "${MLFLOW_ARTIFACTS_DESTINATION:?Give a URI such as s3://bucket/mlflow.}"
: "${MLFLOW_AUTH_ADMIN_PASSWORD:?Choose 12 characters or more.}"
: "${MLFLOW_FLASK_SERVER_SECRET_KEY:?Give a long random string.}"

# The accounts share the registry's database, so that one dump holds both.
database="postgresql+psycopg:///$PGDATABASE"
MLFLOW_AUTH_CONFIG_PATH=$(mktemp)
cat > "$MLFLOW_AUTH_CONFIG_PATH" <<SETTINGS
[mlflow]
database_uri = $database
admin_username = admin
default_permission = READ
# Endpoints ask every few seconds, and a password is slow to hash.
auth_cache_ttl_seconds = 60
SETTINGS

# The list replaces MLflow's own, and accounts.py calls from this machine.
if [ -n "${MLFLOW_SERVER_ALLOWED_HOSTS:-}" ]; then
  export MLFLOW_SERVER_ALLOWED_HOSTS="$MLFLOW_SERVER_ALLOWED_HOSTS,localhost:*,127.0.0.1:*"
fi

export MLFLOW_AUTH_CONFIG_PATH MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
exec mlflow server --app-name basic-auth --backend-store-uri "$database" --host "${MLFLOW_HOST:-127.0.0.1}" "$@"
