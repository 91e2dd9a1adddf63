"""Adds the two accounts that Branchwise uses, or changes their passwords. README.md lists the variables."""

import os
import sys

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

from mlflow.exceptions import MlflowException
from mlflow.server.auth.client import AuthServiceClient

PASSWORDS = {"trainer": "MLFLOW_TRAINER_PASSWORD", "reader": "MLFLOW_READER_PASSWORD"}
WORKSPACE = "default"


def main() -> None:
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_AUTH_ADMIN_PASSWORD", *PASSWORDS.values()):
        if not os.environ.get(name):
            sys.exit(f"Set {name}.")
    os.environ.update(
        MLFLOW_TRACKING_USERNAME="admin", MLFLOW_TRACKING_PASSWORD=os.environ["MLFLOW_AUTH_ADMIN_PASSWORD"]
    )
    client = AuthServiceClient(os.environ["MLFLOW_TRACKING_URI"])
    for user, variable in PASSWORDS.items():
        try:
            client.create_user(user, os.environ[variable])
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            client.update_user_password(user, os.environ[variable])
    # Every account may read. Give this role to each person who promotes.
    if not any(role.name == "trainers" for role in client.list_roles(WORKSPACE)):
        role = client.create_role(WORKSPACE, "trainers")
        for kind in ("experiment", "registered_model"):
            client.add_role_permission(role.id, kind, "*", "MANAGE")
        client.assign_role("trainer", role.id)


if __name__ == "__main__":
    try:
        main()
    except MlflowException as error:
        sys.exit(f"MLflow failed: {error.message}")
