# `serve run cluster/serve.yaml`, or `serve deploy cluster/serve.yaml` on a running cluster.
# docs/serving.md lists every argument. To listen beyond this machine, change the host and set
# DISTMONO_TOKEN in the environment of `ray start`.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: distmono
    route_prefix: /
    import_path: distmono.serving.application:build
    args:
      model: runs/darcy/model
      pools: 2  # fixed, so that deploying another model removes no pool that is in use
      replicas: 1
      max_replicas: 2
