{{- $monitor := .Values.monitoring.podMonitor }}
{{- if $monitor.enabled }}
{{- range list "proxy" "worker" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "baton.metadata" (list $ . $monitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "baton.selector" (list $ .) | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ $monitor.interval }}
      {{- if and (eq . "proxy") (get (include "baton.proxyFlags" $ | fromJson) "ssl-certfile") }}
      scheme: https
      tlsConfig: {insecureSkipVerify: true}  # the certificate is for the public name, not for a pod's address
      {{- end }}
      authorization:
        credentials: {name: {{ include "baton.secret" $ | quote }}, key: admin-key}
      relabelings:
        - {action: replace, targetLabel: job, replacement: baton-{{ . }}}
        - {action: replace, targetLabel: baton_cluster, replacement: {{ include "baton.cluster" $ }}}
{{- end }}
{{- end }}
{{- if .Values.monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" (list . "dashboard" .Values.monitoring.dashboard.labels) | nindent 2 }}
data:
  baton.json: {{ .Files.Get "dashboard.json" | quote }}
{{- end }}
