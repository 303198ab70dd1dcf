# `ray up cluster/aws.yaml`. Set the image, the region and the workers' instance profile first.
cluster_name: distmono
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu
docker:
  image: registry.example.com/distmono:0.1.0
  container_name: distmono

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # Keeps tasks and workers off the head.
    node_config:
      InstanceType: m6i.2xlarge
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200}
  gpu:
    min_workers: 1
    max_workers: 8
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g5.12xlarge
      BlockDeviceMappings: *disk
      IamInstanceProfile: {Name: distmono-worker} # Must read and write the bucket.

# The image has everything. Ray's defaults would install a nightly build.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
