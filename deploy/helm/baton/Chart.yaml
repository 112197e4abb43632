apiVersion: v2
name: baton
description: An LLM server that runs prefill and decode in separate worker pools
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
