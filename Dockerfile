# The tracking server: docker build --target tracking .
FROM python:3.12.11-slim-bookworm AS tracking
COPY constraints.txt mlflow/server.sh mlflow/accounts.py /opt/
RUN pip install --no-cache-dir --constraint /opt/constraints.txt boto3 'mlflow[auth]' 'psycopg[binary]'
USER nobody
WORKDIR /tmp
CMD ["/opt/server.sh"]

# Every Ray node, the head too: Ray and Python must be the same on all.
# The `devel` image has the compilers with which DeepSpeed and FlexAttention build their kernels.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04
# Ray's launcher needs rsync, and KubeRay's probes wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-dev python3-venv rsync openssh-client wget \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv && echo 'PATH=/opt/venv/bin:$PATH' > /etc/profile.d/branchwise.sh
# By default Ray's workers give way to every other process, and Serve waits minutes for a frozen one.
ENV PATH=/opt/venv/bin:$PATH RAY_worker_niceness=0 RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1 \
    RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true HF_HUB_DISABLE_TELEMETRY=1
COPY . /opt/branchwise
# boto3 is for the autoscaler on the head.
RUN pip install --no-cache-dir --constraint /opt/branchwise/constraints.txt /opt/branchwise boto3
USER ubuntu
# Ray's launcher reads HOME from the image, to know where to mount the cluster's token.
ENV HOME=/home/ubuntu
RUN mkdir /home/ubuntu/.ray
WORKDIR /home/ubuntu
