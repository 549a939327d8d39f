apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: acc-ray
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: acc-ray}
  policyTypes: [Ingress]
  ingress:
    # Ray's nodes talk on many ports. This also lets agents reach the models on port 8000, which asks for no token.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: acc-ray}
    # Workbenches and other pods of the project. Both ports ask for Ray's token.
    - from:
        - podSelector: {}
      ports:
        - port: 8265
        - port: 10001
    # KubeRay follows jobs and Serve applications.
    - from:
        - namespaceSelector:
            matchExpressions:
              - key: kubernetes.io/metadata.name
                operator: In
                values: [redhat-ods-applications, opendatahub, ray-system]
          podSelector:
            matchExpressions:
              - key: app.kubernetes.io/name
                operator: In
                values: [kuberay, kuberay-operator]
      ports:
        - port: 8265
        - port: 8000
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: openshift-user-workload-monitoring}
      ports:
        - port: 9464
