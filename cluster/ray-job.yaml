# The main job on a cluster of its own. The secret "distmono" holds the storage's credentials.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distmono-darcy
spec:
  entrypoint: distmono run jobs/darcy.yaml --out s3://my-bucket/darcy --gpus 0.25
  backoffLimit: 2 # A new attempt skips whatever the last one finished.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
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
