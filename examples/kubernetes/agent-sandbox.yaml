# A warm pool whose pods have no agent, and so no network, until they are claimed.
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxTemplate
metadata:
  name: governed
  namespace: agents
spec:
  # agent-sandbox's own policy allows the public internet only, and the sidecar needs more.
  networkPolicy:
    ingress: []
    egress:
      - to:
          - namespaceSelector:
              matchLabels: {kubernetes.io/metadata.name: exeat}
            podSelector:
              matchLabels: {app.kubernetes.io/name: exeat, app.kubernetes.io/component: broker}
        ports: [{protocol: TCP, port: 8443}]
      - to:
          - namespaceSelector:
              matchLabels: {kubernetes.io/metadata.name: kube-system}
        ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]
      - to:
          - ipBlock:
              cidr: 0.0.0.0/0
              except: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 169.254.0.0/16]
  podTemplate:
    metadata:
      annotations:
        exeat.dev/claimable: reviewer
    spec:
      dnsPolicy: ClusterFirst
      containers:
        - name: agent
          image: python:3.13-slim
          command: [sleep, infinity]
---
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxWarmPool
metadata:
  name: governed
  namespace: agents
spec:
  replicas: 3
  sandboxTemplateRef: {name: governed}
---
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxClaim
metadata:
  name: pr-42
  namespace: agents
spec:
  warmPoolRef: {name: governed}
  # Not `env`, which would cost the warm pod.
  additionalPodMetadata:
    annotations:
      exeat.dev/agent: reviewer
      exeat.dev/task: PR-42
