# The HTTP service. The secret "distmono" holds DISTMONO_TOKEN and the storage's credentials.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: distmono-service
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    logging_config:
      enable_access_log: false
    applications:
      - name: distmono
        route_prefix: /
        import_path: distmono.serving.application:build
        args:
          model: s3://my-bucket/darcy/model
          pools: 2
          replicas: 2
          max_replicas: 8
          cpus: 1
          gpus: 0.25
  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # Keeps tasks and workers off the head.
        num-gpus: "0" # On a GPU node, Ray would count GPUs that are not this pod's.
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/distmono:0.1.0
              envFrom: &secrets
                - secretRef:
                    name: distmono
              resources:
                limits: {cpu: 4, memory: 16Gi}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                envFrom: *secrets
                resources:
                  limits: {cpu: 7, memory: 28Gi, nvidia.com/gpu: 1}
