"""Runs and model versions in MLflow: the server at MLFLOW_TRACKING_URI, or SQLite under BRANCHWISE_HOME."""

import logging
import os

# MLflow reads these when it is imported.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
# The default spends four minutes on a dead server, each call.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")

logging.getLogger("alembic").setLevel(logging.ERROR)
