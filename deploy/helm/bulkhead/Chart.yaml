apiVersion: v2
name: bulkhead
description: A fleet of hosts that run untrusted code in microVMs, behind one endpoint
version: 0.1.0
kubeVersion: ">=1.29.0-0"
