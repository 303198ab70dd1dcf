# `ray up cluster/aws.yaml`. First set the image and the region, and make the two instance profiles
# that docs/clusters.md describes.
cluster_name: distmono
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false # An idle node is deleted. A stopped one's disk would still be billed.
auth:
  ssh_user: ubuntu
docker:
  image: registry.example.com/distmono:0.1.0
  container_name: distmono
  run_options: ["--ulimit nofile=65536:65536"]
  # Ray picks NVIDIA's runtime, but that shows a container no GPU unless this is set.
  worker_run_options: ["--env NVIDIA_VISIBLE_DEVICES=all"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # Keeps tasks and workers off the head.
    node_config:
      InstanceType: m6i.2xlarge
      # Ray's default image is of Ubuntu 18.04, whose driver is too old for torch's CUDA.
      ImageId: &ami resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200}
      # Ray's default profile may not pass a role, and so could not start these workers.
      IamInstanceProfile: {Name: distmono-head}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g5.12xlarge
      ImageId: *ami
      BlockDeviceMappings: *disk
      IamInstanceProfile: {Name: distmono-worker}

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
