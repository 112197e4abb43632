{{- $scaling := .Values.autoscaling }}
{{- if $scaling.enabled }}
{{- if has (get (include "baton.proxyFlags" . | fromJson) "rebalance" | toString | lower) (list "true" "1" "yes" "on") }}
{{- fail "autoscaling.enabled and the rebalance flag would both resize the pools. Choose one." }}
{{- end }}
{{- range $role, $pool := pick .Values.pools "prefill" "decode" }}
{{- if gt (max 1 $pool.replicas) (int64 $pool.maxReplicas) }}
{{- fail (printf "pools.%s has more replicas than its maxReplicas, %v. Raise that." $role $pool.maxReplicas) }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "baton.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "baton.name" $ }}-{{ $role }}
  minReplicaCount: {{ max 1 $pool.replicas }}
  maxReplicaCount: {{ $pool.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ $scaling.scaleDownSeconds }}}
  triggers:
    # The query gives a number of workers, so an average of 1 a pod is that many pods.
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling.enabled needs autoscaling.prometheusUrl." $scaling.prometheusUrl | quote }}
        query: max(baton_recommended_workers{job="baton-proxy", baton_cluster="{{ include "baton.cluster" $ }}", pool="{{ $role }}"})
        threshold: "1"
        ignoreNullValues: "false"  # with no figure the pool stays as it is, and does not shrink
      {{- with $scaling.authentication.name }}
        authModes: {{ quote $scaling.authentication.modes }}
      authenticationRef: {name: {{ quote . }}}
      {{- end }}
{{- end }}
{{- end }}
