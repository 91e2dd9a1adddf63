"""PostgreSQL, an S3-compatible store, and the tracking server as mlflow/ starts it."""

import json
import os
import subprocess
import sys
import urllib.request
from contextlib import suppress

import boto3
from botocore.exceptions import BotoCoreError, ClientError
from machines import ROOT, SECRETS, Machine

STORE = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
    "AWS_REGION": "us-east-1",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_SECRET_ACCESS_KEY": SECRETS["store"],
}
POSTGRES = {"PGHOST": "127.0.0.1", "PGUSER": "mlflow", "PGPASSWORD": SECRETS["postgres"]}
BUCKETS = ("branchwise", "mlflow")


def account(name, port=5000):
    """`trainer` or `reader`, for both the store and the tracking server."""
    return STORE | {
        "AWS_ACCESS_KEY_ID": name,
        "BRANCHWISE_STORAGE": "s3://branchwise/main",
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}",
        "MLFLOW_TRACKING_USERNAME": name,
        "MLFLOW_TRACKING_PASSWORD": SECRETS[name],
    }


def s3():
    return boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=STORE["AWS_ENDPOINT_URL"],
        aws_access_key_id="admin",
        aws_secret_access_key=SECRETS["store"],
    )


def start_store(folder):
    rights = {"admin": ["Admin"], "trainer": ["Read", "List", "Write"], "reader": ["Read", "List"]}
    identities = [
        {
            "name": name,
            "credentials": [{"accessKey": name, "secretKey": SECRETS["store"]}],
            "actions": actions,
        }
        for name, actions in rights.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    command = ["weed", "server", "-ip=127.0.0.1", "-dir=.", "-s3", "-s3.config=s3.json", "-volume.max=100"]
    store = Machine(folder, [*command, "-master.volumeSizeLimitMB=64", "-master.telemetry=false"], os.environ)

    def has_buckets():
        with suppress(BotoCoreError, ClientError):
            for bucket in set(BUCKETS) - {own["Name"] for own in s3().list_buckets()["Buckets"]}:
                s3().create_bucket(Bucket=bucket)
            return all(s3().put_object(Bucket=bucket, Key="ready", Body=b"yes") for bucket in BUCKETS)

    return store.listening(8333).wait_until(has_buckets)


def postgres(*command, **options):
    return subprocess.run(
        command, env=os.environ | POSTGRES, capture_output=True, **{"check": True} | options
    )


def start_postgres(folder):
    script = (
        'initdb --pgdata=data --username=mlflow --auth=scram-sha-256 --pwfile=<(echo "$PGPASSWORD") && '
        "exec postgres -D data -h 127.0.0.1 -k ''"
    )
    # It refuses to run as root.
    database = Machine(
        folder, ["bash", "-c", script], os.environ | POSTGRES, ["--unshare-user", "--uid", 1000]
    )
    return database.wait_until(lambda: postgres("pg_isready", check=False).returncode == 0)


def _server_settings():
    return (
        os.environ
        | POSTGRES
        | STORE
        | {
            "AWS_ACCESS_KEY_ID": "trainer",
            "MLFLOW_SERVER_ALLOWED_HOSTS": "mlflow.example.com",
            "MLFLOW_ARTIFACTS_DESTINATION": "s3://mlflow/artifacts",
            "MLFLOW_AUTH_ADMIN_PASSWORD": SECRETS["admin"],
            "MLFLOW_FLASK_SERVER_SECRET_KEY": SECRETS["admin"][::-1],
        }
    )


def start_tracking(folder, database, port):
    def is_healthy():
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return True

    command = [ROOT / "mlflow" / "server.sh", f"--port={port}", "--workers=1"]
    return Machine(folder, command, _server_settings() | {"PGDATABASE": database}).wait_until(is_healthy)


def add_accounts():
    passwords = {f"MLFLOW_{name.upper()}_PASSWORD": SECRETS[name] for name in ("trainer", "reader")}
    env = _server_settings() | passwords | {"MLFLOW_TRACKING_URI": "http://127.0.0.1:5000"}
    subprocess.run([sys.executable, ROOT / "mlflow" / "accounts.py"], env=env, check=True)
