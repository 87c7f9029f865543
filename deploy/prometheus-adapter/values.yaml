# Values for prometheus-adapter's chart. They give the autoscalers each pod's queue: that of its
# fullest replica, averaged over a minute so that one burst starts no pod.
rules:
  custom:
    - seriesQuery: triton_omni_stage_queue{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
