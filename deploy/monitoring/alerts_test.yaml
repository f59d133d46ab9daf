# promtool test rules deploy/monitoring/alerts_test.yaml
# A check with no exp_alerts expects silence.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: Failures page until they stop. Bad uploads and a quiet model's one failure don't.
    interval: 1m
    input_series:
      - series: servekit_request_seconds_count{instance="a", model_name="cats", status="200"}
        values: 0+95x60
      - series: servekit_request_seconds_count{instance="a", model_name="cats", status="500"}
        values: 0+5x30 150+0x30
      - series: servekit_request_seconds_count{instance="a", model_name="dogs", status="200"}
        values: 0+50x60
      - series: servekit_request_seconds_count{instance="a", model_name="dogs", status="415"}
        values: 0+50x60
      - series: servekit_request_seconds_count{instance="a", model_name="rare", status="500"}
        values: 0+0x18 1+0x40
    alert_rule_test:
      - eval_time: 22m
        alertname: ServekitErrorBudgetBurning
        exp_alerts:
          - exp_labels: {model_name: cats, severity: page}
            exp_annotations:
              summary: "cats fails 5% of its requests."
              action: "Read `servekit logs`. If a deploy came just before, run `servekit rollback`."
      - {eval_time: 45m, alertname: ServekitErrorBudgetBurning}

  - name: 0.5% of failures is a ticket, and 0.05% is within the budget.
    interval: 1m
    input_series:
      - series: servekit_request_seconds_count{instance="a", model_name="cats", status="200"}
        values: 0+995x180
      - series: servekit_request_seconds_count{instance="a", model_name="cats", status="503"}
        values: 0+5x180
      - series: servekit_request_seconds_count{instance="a", model_name="dogs", status="200"}
        values: 0+1999x180
      - series: servekit_request_seconds_count{instance="a", model_name="dogs", status="503"}
        values: 0+1x180
    alert_rule_test:
      - {eval_time: 30m, alertname: ServekitErrorBudgetLeaking}
      - eval_time: 2h
        alertname: ServekitErrorBudgetLeaking
        exp_alerts:
          - exp_labels: {model_name: cats, severity: ticket}
            exp_annotations:
              summary: "cats fails more than the 0.1% of requests that it may."
              action: "`servekit status MODEL` counts the errors by kind."

  - name: Each model is held to its own target.
    interval: 1m
    input_series:
      - series: servekit_request_seconds_bucket{model_name="cats", status="200", le="1"}
        values: 0+0x30
      - series: servekit_request_seconds_bucket{model_name="cats", status="200", le="3"}
        values: 0+100x30
      - series: servekit_request_seconds_bucket{model_name="cats", status="200", le="+Inf"}
        values: 0+100x30
      - series: servekit_request_seconds_bucket{model_name="ocr", status="200", le="30"}
        values: 0+100x30
      - series: servekit_request_seconds_bucket{model_name="ocr", status="200", le="+Inf"}
        values: 0+100x30
      - series: servekit_request_seconds_bucket{model_name="dogs", status="200", le="0.5"}
        values: 0+100x30
      - series: servekit_request_seconds_bucket{model_name="dogs", status="200", le="+Inf"}
        values: 0+100x30
    alert_rule_test:
      - {eval_time: 5m, alertname: ServekitSlow}
      - eval_time: 20m
        alertname: ServekitSlow
        exp_alerts:
          - exp_labels: {model_name: cats, severity: page}
            exp_annotations:
              summary: "cats has a p99 of 2.98s."
              action: "If the time is in the queue, add machines, as `servekit plan` advises. Otherwise run `servekit tune`."

  - name: A full queue pages, and clients that leave don't.
    interval: 1m
    input_series:
      - series: servekit_request_seconds_count{instance="a", model_name="cats", status="200"}
        values: 0+80x30
      - series: servekit_request_seconds_count{instance="a", model_name="cats", status="503"}
        values: 0+10x30
      - series: servekit_request_seconds_count{instance="a", model_name="cats", status="499"}
        values: 0+10x30
      - series: servekit_refusals_total{instance="a", model_name="cats", reason="queue_full"}
        values: 0+10x30
      - series: servekit_refusals_total{instance="a", model_name="cats", reason="disconnected"}
        values: 0+10x30
    alert_rule_test:
      - {eval_time: 3m, alertname: ServekitRefusing}
      - eval_time: 15m
        alertname: ServekitRefusing
        exp_alerts:
          - exp_labels: {instance: a, model_name: cats, reason: queue_full, severity: page}
            exp_annotations:
              summary: "cats refuses 10% of its requests: queue_full."
              action: "For a full queue or full uploads, add machines. Otherwise `servekit status` gives the cause."

  - name: One crash is no loop.
    interval: 1m
    input_series:
      - series: servekit_worker_restarts_total{instance="a", model_name="cats"}
        values: 0+1x30
      - series: servekit_worker_restarts_total{instance="a", model_name="dogs"}
        values: 0 0 1+0x30
    alert_rule_test:
      - {eval_time: 2m, alertname: ServekitCrashLooping}
      - eval_time: 10m
        alertname: ServekitCrashLooping
        exp_alerts:
          - exp_labels: {instance: a, model_name: cats, severity: page}
            exp_annotations:
              summary: "The workers of cats keep crashing on a."
              action: "Read `servekit logs`, and look in the kernel's log for out-of-memory kills."

  - name: A model may sleep now and then.
    interval: 1m
    input_series:
      - series: servekit_evictions_total{instance="a", model_name="cats"}
        values: 0+4x60
      - series: servekit_evictions_total{instance="a", model_name="dogs"}
        values: 0+0.5x60
    alert_rule_test:
      - {eval_time: 10m, alertname: ServekitThrashing}
      - eval_time: 40m
        alertname: ServekitThrashing
        exp_alerts:
          - exp_labels: {instance: a, model_name: cats, severity: ticket}
            exp_annotations:
              summary: "cats is put to sleep more than once a minute on a."
              action: "Raise `serve --memory`, move models to another machine, or set `sleep: never` for this one."

  - name: Only a target that was a servekit server counts.
    interval: 1m
    input_series:
      - series: up{job="j", instance="a"}
        values: 1+0x5 0+0x30
      - series: servekit_memory_budget_bytes{job="j", instance="a"}
        values: 9+0x5
      - series: up{job="j", instance="other"}
        values: 0+0x36
    alert_rule_test:
      - {eval_time: 4m, alertname: ServekitDown}
      - eval_time: 20m
        alertname: ServekitDown
        exp_alerts:
          - exp_labels: {instance: a, job: j, severity: page}
            exp_annotations:
              summary: "The server on a does not answer."
              action: "Read `servekit logs` there, and start it again."

  - name: A lag that keeps growing pages. A burst that is worked off, and a steady lag, don't.
    interval: 1m
    input_series:
      - {series: 'servekit_stream_info{instance="a", model_name="cats", input="uploads"}', values: 1x60}
      - {series: 'servekit_stream_lag_messages{instance="a"}', values: 0+100x60}
      - {series: 'servekit_stream_info{instance="b", model_name="dogs", input="uploads"}', values: 1x60}
      - {series: 'servekit_stream_lag_messages{instance="b"}', values: 0x5 9000-100x55}
      - {series: 'servekit_stream_info{instance="c", model_name="owls", input="uploads"}', values: 1x60}
      - {series: 'servekit_stream_lag_messages{instance="c"}', values: 500x60}
    alert_rule_test:
      - eval_time: 30m
        alertname: ServekitLagGrowing
        exp_alerts:
          - exp_labels: {model_name: cats, input: uploads, severity: page}
            exp_annotations:
              summary: "cats is 3k messages behind on uploads, and falling further back."
              action: "If `servekit_stream_retries_total` rises, its cause is down. Otherwise add consumers, and on Kafka partitions."

  - name: A label whose share doubles is a ticket. tests/e2e/test_drift.py has noisy traffic.
    interval: 5m
    input_series:
      - {series: 'servekit_images_total{model_name="cats"}', values: 0+1000x312}
      - {series: 'servekit_predictions_total{model_name="cats", label="nsfw"}', values: 0+100x300 30200+200x11}
    alert_rule_test:
      - {eval_time: 25h, alertname: ServekitAnswersShifted}
      - eval_time: 26h
        alertname: ServekitAnswersShifted
        exp_alerts:
          - exp_labels: {model_name: cats, answer: the label nsfw, severity: ticket}
            exp_annotations:
              summary: "cats gives the label nsfw for 20% of its files, unlike at this hour on earlier days."
              action: "If a deploy came just before, run `servekit rollback`. Otherwise look at what the clients send."
