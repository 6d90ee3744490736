# Needs Kubernetes 1.29 or later. Name your registry below, and then in this folder:
#
#     (umask 077; head -c 32 /dev/urandom | base64 > secret)
#     kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [shards.yaml, policy.yaml, workers.yaml]
images:
  - {name: psd, newName: registry.example.com/psd, newTag: 0.1.0}
  - {name: psd-worker, newName: registry.example.com/psd-worker, newTag: 0.1.0}
# There is no default: without the file, nothing is applied. Git ignores it.
secretGenerator:
  - {name: psd, files: [secret]}
