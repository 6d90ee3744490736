# The metrics ask for no secret, and name the workers' hosts. So only pods of this namespace, and of
# the one called monitoring, reach them. A node's probes always do.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: psd
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: psd, app.kubernetes.io/component: shard}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50000}] # the secret guards it
    - ports: [{port: 9500}]
      from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
