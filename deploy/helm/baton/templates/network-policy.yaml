{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $proxies := dict "podSelector" (dict "matchLabels" (include "baton.selector" (list . "proxy") | fromYaml)) }}
{{- $workers := dict "podSelector" (dict "matchLabels" (include "baton.selector" (list . "worker") | fromYaml)) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (list . "workers") | nindent 2 }}
spec:
  {{- toYaml $workers | nindent 2 }}
  policyTypes: [Ingress]
  ingress:
    # Any port, as the KV transports choose their own. UCX and NCCL do not authenticate, so this rule is their lock.
    - from: {{ list $workers | toJson }}
    - from: {{ list $proxies | toJson }}
      ports: [{port: 7000}]
    {{- with $policy.scrapers }}
    - from: {{ toJson . }}
      ports: [{port: 9000}]
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (list . "proxy") | nindent 2 }}
spec:
  {{- toYaml $proxies | nindent 2 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      {{- with $policy.clients }}
      from: {{ concat . $policy.scrapers | toJson }}
      {{- end }}
{{- if not .Values.redis.url }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (list . "redis") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "baton.selector" (list . "redis") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ list $proxies $workers | toJson }}
      ports: [{port: 6379}]
{{- end }}
{{- end }}
