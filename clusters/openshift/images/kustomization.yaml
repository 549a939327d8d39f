# Set each newName to where you pushed the image.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - name: acc-ray
    newName: YOUR-REGISTRY/acc-ray
    newTag: latest
  - name: acc-ray-vllm
    newName: YOUR-REGISTRY/acc-ray-vllm
    newTag: latest
