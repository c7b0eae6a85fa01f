apiVersion: v2
name: exeat
description: A deny-by-default sidecar at the network edge of every AI agent's pod
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecars, and match conditions on webhooks.
kubeVersion: ">=1.30.0-0"
keywords: [agents, egress, proxy, sandbox, secrets]
