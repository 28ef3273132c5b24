apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmroute
spec:
  podSelector:
    matchLabels: {warmroute/role: ray}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
    - from:
        - podSelector:
            matchLabels: {warmroute/role: ray}
    # KubeRay deploys through the dashboard, which also wants Ray's token.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
