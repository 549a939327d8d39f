apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - networkpolicy.yaml
generatorOptions:
  disableNameSuffixHash: true # the other folders refer to these by name
configMapGenerator:
  - name: acc-node
    literals:
      - ACC_DEPLOY_MODE=rhoai
      - HOME=/home/acc
      - XDG_DATA_HOME=/home/acc/data
      - ACC_CACHE=/home/acc/cache
      - HF_HOME=/home/acc/huggingface
      - RAY_USAGE_STATS_ENABLED=0
      - RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ # Ray reports once even when the statistics are off
      - ORT_DISABLE_TELEMETRY=1
      - HF_HUB_DISABLE_TELEMETRY=1
      - VLLM_NO_USAGE_STATS=1
  - name: acc-ray-bootstrap # without this file in its home, a head probes cloud metadata addresses at every start
    literals:
      - ray_bootstrap_config.yaml={}
