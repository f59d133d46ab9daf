# Prometheus rules for servekit. docs/metrics.md shows how to load them.
groups:
  - name: servekit-targets
    rules:
      # Copy this rule for each model whose p99 may pass the default of 1 second.
      - record: model_name:servekit_p99_target:seconds
        expr: vector(60)
        labels: {model_name: ocr}

  - name: servekit
    rules:
      - record: model_name:servekit_request_seconds:p99_5m
        expr: |
          histogram_quantile(0.99, sum by (model_name, le) (
            rate(servekit_request_seconds_bucket{status=~"2.."}[5m])))

      # The budget is 0.1% of a month's requests. At 14.4 times that rate, an hour spends 2% of it.
      # The short window ends the alert soon after the failures do.
      - alert: ServekitErrorBudgetBurning
        expr: |
          sum by (model_name) (rate(servekit_request_seconds_count{status=~"5.."}[1h]))
            / sum by (model_name) (rate(servekit_request_seconds_count[1h])) > 14.4 * 0.001
          and sum by (model_name) (rate(servekit_request_seconds_count{status=~"5.."}[5m]))
            / sum by (model_name) (rate(servekit_request_seconds_count[5m])) > 14.4 * 0.001
          and sum by (model_name) (increase(servekit_request_seconds_count{status=~"5.."}[1h])) >= 5
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.model_name }} fails {{ $value | humanizePercentage }} of its requests."
          action: Read `servekit logs`. If a deploy came just before, run `servekit rollback`.

      - alert: ServekitErrorBudgetLeaking
        expr: |
          sum by (model_name) (rate(servekit_request_seconds_count{status=~"5.."}[3d]))
            / sum by (model_name) (rate(servekit_request_seconds_count[3d])) > 0.001
          and sum by (model_name) (rate(servekit_request_seconds_count{status=~"5.."}[6h]))
            / sum by (model_name) (rate(servekit_request_seconds_count[6h])) > 0.001
          and sum by (model_name) (increase(servekit_request_seconds_count{status=~"5.."}[3d])) >= 5
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.model_name }} fails more than the 0.1% of requests that it may."
          action: "`servekit status MODEL` counts the errors by kind."

      - alert: ServekitSlow
        expr: |
          model_name:servekit_request_seconds:p99_5m
            > on (model_name) model_name:servekit_p99_target:seconds
          or (model_name:servekit_request_seconds:p99_5m > 1
            unless on (model_name) model_name:servekit_p99_target:seconds)
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.model_name }} has a p99 of {{ $value | humanizeDuration }}."
          action: If the time is in the queue, add machines, as `servekit plan` advises. Otherwise run `servekit tune`.

      - alert: ServekitRefusing
        expr: |
          sum by (instance, model_name, reason) (rate(
            servekit_refusals_total{reason=~"queue_full|uploads_full|no_workers|unavailable"}[5m]))
          / ignoring (reason) group_left
            sum by (instance, model_name) (rate(servekit_request_seconds_count[5m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.model_name }} refuses {{ $value | humanizePercentage }} of its requests: {{ $labels.reason }}."
          action: For a full queue or full uploads, add machines. Otherwise `servekit status` gives the cause.

      - alert: ServekitCrashLooping
        expr: sum by (instance, model_name) (increase(servekit_worker_restarts_total[15m])) > 4
        labels: {severity: page}
        annotations:
          summary: "The workers of {{ $labels.model_name }} keep crashing on {{ $labels.instance }}."
          action: Read `servekit logs`, and look in the kernel's log for out-of-memory kills.

      - alert: ServekitThrashing
        expr: sum by (instance, model_name) (increase(servekit_evictions_total[15m])) > 15
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.model_name }} is put to sleep more than once a minute on {{ $labels.instance }}."
          action: "Raise `serve --memory`, move models to another machine, or set `sleep: never` for this one."

      - alert: ServekitDown
        expr: up == 0 and on (job, instance) max_over_time(servekit_memory_budget_bytes[1d])
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "The server on {{ $labels.instance }} does not answer."
          action: Read `servekit logs` there, and start it again.

      # A burst that the consumers are working off has a falling lag, and stays quiet.
      - record: model_name:servekit_stream_lag_messages:max
        expr: |
          max by (model_name, input) (
            servekit_stream_lag_messages * on (job, instance) group_left (model_name, input) servekit_stream_info)
      - alert: ServekitLagGrowing
        expr: |
          model_name:servekit_stream_lag_messages:max > 100
          and deriv(model_name:servekit_stream_lag_messages:max[10m]) > 0.1
        for: 20m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.model_name }} is {{ $value | humanize }} messages behind on {{ $labels.input }}, and falling further back."
          action: If `servekit_stream_retries_total` rises, its cause is down. Otherwise add consumers, and on Kafka partitions.

  - name: servekit-answers
    interval: 5m
    rules:
      # Labels, flags, warnings and ranges of the best score are all `answer`s, so one alert serves.
      - record: model_name_answer:servekit_answers:increase30m
        expr: |
          sum by (model_name, answer) (
            label_replace(increase(servekit_predictions_total{label!="(other)"}[30m]), "answer", "the label $1", "label", "(.*)")
            or label_replace(increase(servekit_flags_total[30m]), "answer", "the flag $1", "flag", "(.*)")
            or label_replace(increase(servekit_warnings_total[30m]), "answer", "the warning $1", "type", "(.*)")
            or label_replace(increase(servekit_best_score_bucket{le=~"0.5|0.9"}[30m]), "answer", "a score up to $1", "le", "(.*)")
            or label_replace(
              increase(servekit_best_score_count[30m]) - ignoring (le) increase(servekit_best_score_bucket{le="0.9"}[30m]),
              "answer", "a score over 0.9", "", ""))
      - record: model_name:servekit_images:increase30m
        expr: sum by (model_name) (increase(servekit_images_total[30m]))

      # The same half hour of the three days before, as far as they are known.
      - record: model_name_answer:servekit_answers:earlier
        expr: |
          sum without (day) (
            label_replace(model_name_answer:servekit_answers:increase30m offset 1d, "day", "1", "", "")
            or label_replace(model_name_answer:servekit_answers:increase30m offset 2d, "day", "2", "", "")
            or label_replace(model_name_answer:servekit_answers:increase30m offset 3d, "day", "3", "", ""))
      - record: model_name_answer:servekit_images:earlier
        expr: |
          sum without (day) (
            label_replace(0 * model_name_answer:servekit_answers:increase30m offset 1d + on (model_name) group_left model_name:servekit_images:increase30m offset 1d, "day", "1", "", "")
            or label_replace(0 * model_name_answer:servekit_answers:increase30m offset 2d + on (model_name) group_left model_name:servekit_images:increase30m offset 2d, "day", "2", "", "")
            or label_replace(0 * model_name_answer:servekit_answers:increase30m offset 3d + on (model_name) group_left model_name:servekit_images:increase30m offset 3d, "day", "3", "", ""))
      - record: model_name_answer:servekit_answers:usual_share
        expr: model_name_answer:servekit_answers:earlier / (model_name_answer:servekit_images:earlier > 0)
      - record: model_name_answer:servekit_answers:share
        expr: |
          (model_name_answer:servekit_answers:increase30m or on (model_name, answer) 0 * model_name_answer:servekit_answers:earlier)
            / on (model_name) group_left () (model_name:servekit_images:increase30m > 0)

      # The share must have changed by a large factor, and by five standard errors. Those are
      # taken on the arcsine of its root, where they depend on the counts alone.
      - alert: ServekitAnswersShifted
        expr: |
          (
            model_name_answer:servekit_answers:share > 1.6 * model_name_answer:servekit_answers:usual_share
            or model_name_answer:servekit_answers:share < 0.5 * model_name_answer:servekit_answers:usual_share
          ) and
          abs(
            asin(sqrt(clamp(model_name_answer:servekit_answers:share, 0, 1)))
            - asin(sqrt(clamp(model_name_answer:servekit_answers:usual_share, 0, 1)))
          ) > 5 / 2 * sqrt(
            1 / model_name_answer:servekit_images:earlier
            + on (model_name) group_left 1 / model_name:servekit_images:increase30m)
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.model_name }} gives {{ $labels.answer }} for {{ $value | humanizePercentage }} of its files, unlike at this hour on earlier days."
          action: If a deploy came just before, run `servekit rollback`. Otherwise look at what the clients send.
