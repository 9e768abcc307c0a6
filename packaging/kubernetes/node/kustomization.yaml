# One runtime with its own store. docs/guide-production.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - statefulset.yaml
  - service.yaml
labels:
  - pairs: {app.kubernetes.io/name: keel}
    includeSelectors: true
images:
  - name: keel
    newName: registry.example.com/keel
    newTag: "0.1.0"
configMapGenerator:
  - name: keel-config
    files: [keel.yaml]
