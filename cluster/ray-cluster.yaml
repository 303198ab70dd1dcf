# A standing cluster for `ray job submit`. The secret "distmono" holds the storage's credentials.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: distmono
spec:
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
