groups:
  - name: pymon
    rules:
      - alert: GpuJobIdle
        expr: pymon_job_finding{code="all_idle"}
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: All GPUs of job {{ $labels.slurm_job }} ({{ $labels.user }}) have been idle for half an hour.
      - alert: GpuJobSeemsHung
        expr: pymon_job_finding{code="possible_hang"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.slurm_job }} ({{ $labels.user }}) seems to have hung.
      - alert: GpuJobWillTimeOut
        expr: pymon_job_remaining_seconds > pymon_job_time_left_seconds
        for: 30m
        labels: {severity: info}
        annotations:
          summary: At its pace, job {{ $labels.slurm_job }} ({{ $labels.user }}) will reach its time limit first.
      - alert: GpuJobUnobserved
        expr: pymon_job_finding{code="unobserved"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some GPUs of job {{ $labels.slurm_job }} give no readings. Check its nodes and their file system.
      - alert: PymonTopStale
        expr: time() - pymon_snapshot_timestamp_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: pymon's figures are over five minutes old. Check pymon-top.service on {{ $labels.instance }}.
