# Prometheus rules for the file that `ortprobe watch --metrics` writes.
groups:
  - name: ortprobe
    rules:
      - alert: OrtLeak
        expr: ortprobe_findings{kind!~"retained|growth"} > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has a finding of kind {{ $labels.kind }}; run ortprobe snapshot there"
      - alert: OrtGrowth
        # A cache rises until it is full, so this waits longer.
        expr: ortprobe_findings{kind="growth"} > 0
        for: 6h
        labels:
          severity: warning
        annotations:
          summary: "Something on {{ $labels.instance }} has been rising for 6 hours"
      - alert: OrtMemoryRising
        expr: delta(ortprobe_memory_bytes{part!="files"}[6h]) > 500e6
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.part }} on {{ $labels.instance }} grew by more than 500 MB in 6 hours"
      - alert: OrtNearItsLimit
        expr: sum without (part) (ortprobe_memory_bytes{part!="files"}) > 0.9 * (ortprobe_memory_limit_bytes > 0)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} uses more than 90% of its memory limit"
      - alert: OrtprobeIsBlind
        expr: time() - ortprobe_updated_timestamp_seconds > 1800 or ortprobe_inconclusive == 1
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "ortprobe on {{ $labels.instance }} has stopped, or cannot give a verdict"
