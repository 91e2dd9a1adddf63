# A cluster on AWS for `ray up`. Replace each REPLACE_ word first: docs/cluster.md says with what.
# Keys that look needless are here because Ray's defaults for them are unsafe.
cluster_name: branchwise
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true
  # Otherwise idle nodes are stopped, and their disks are billed.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: REPLACE_REGISTRY/branchwise:0.1.0
  container_name: branchwise
  run_options:
    - --env-file=/home/ubuntu/branchwise.env
    - --env=RAY_AUTH_MODE=token
    - --ulimit=nofile=65536:65536

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config: &node
      InstanceType: m7i.2xlarge
      ImageId: REPLACE_AMI
      # With no group of your own, Ray makes one that opens SSH to the world.
      SecurityGroupIds: [REPLACE_SECURITY_GROUP]
      SubnetIds: [REPLACE_PRIVATE_SUBNET]
      IamInstanceProfile: {Name: branchwise-head}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3, Encrypted: true}

  # Branchwise sends each kind of work to the nodes with a resource named `training` or `serving`.
  training:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4, training: 1}
    node_config:
      <<: *node
      InstanceType: g6e.12xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: branchwise-training}

  serving:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16, GPU: 1, serving: 1}
    node_config:
      <<: *node
      InstanceType: g6e.4xlarge
      IamInstanceProfile: {Name: branchwise-serving}
    initialization_commands:
      - &log_in aws ecr get-login-password | docker login --username AWS --password-stdin REPLACE_REGISTRY
      - >-
        umask 077 && aws secretsmanager get-secret-value --secret-id branchwise/reader
        --query SecretString --output text > /home/ubuntu/branchwise.env

initialization_commands:
  - *log_in
  - >-
    umask 077 && aws secretsmanager get-secret-value --secret-id branchwise/trainer
    --query SecretString --output text > /home/ubuntu/branchwise.env

# The image has everything. Left out, these would install a nightly Ray.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --num-cpus=0 --num-gpus=0 --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
