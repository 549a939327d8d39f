apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: acc-ray
spec:
  groups:
    - name: acc-ray
      rules:
        - alert: AccCollectiveSilent
          expr: max by (collective) (max_over_time(acc_journal_up[1d])) unless on (collective) acc_journal_up
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.collective }} has stopped reporting. Run acc status, and read the keeper's log."
        - alert: AccJournalDown
          expr: acc_journal_up == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.collective }} cannot reach its journal, so no task moves. Check the database."
        - alert: AccAgentsDown
          expr: acc_agents{state="down"} > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "Agents of {{ $labels.role }} in {{ $labels.collective }} are down. Run acc status."
        - alert: AccStopAll
          expr: acc_stop_all == 1
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "STOP ALL is set in {{ $labels.collective }}. acc resume lifts it."
        - alert: AccEffectInDoubt
          expr: acc_decisions_open{kind="in_doubt"} > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "A tool call in {{ $labels.collective }} may or may not have run. Run acc oversight."
        - alert: AccDecisionWaiting
          expr: acc_decision_oldest_seconds > 3600
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "A decision in {{ $labels.collective }} has waited for over an hour. Run acc oversight."
        - alert: AccTasksFailing
          expr: |
            sum by (collective, role) (increase(acc_tasks_ended_total{state="failed"}[15m])) >= 5
            and
            sum by (collective, role) (increase(acc_tasks_ended_total{state="failed"}[15m]))
              > 0.2 * sum by (collective, role) (increase(acc_tasks_ended_total[15m]))
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "Over a fifth of the tasks of {{ $labels.role }} in {{ $labels.collective }} fail. Run acc logs."
        - alert: AccCodeUnavailable
          expr: acc_tasks_open{reason="code_unavailable"} > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.role }} in {{ $labels.collective }} cannot load a tool. Mend it, and run acc up."
        - alert: AccModelNotStarting
          expr: acc_tasks_open{reason="model_starting"} > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "The model of {{ $labels.role }} in {{ $labels.collective }} does not start. Run serve status."
        - alert: AccPeerLinkDown
          expr: acc_peer_link_up == 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.collective }} has no link to {{ $labels.peer }}. Run acc peers list."
        - alert: AccTracesBehind
          expr: acc_trace_backlog_events > 10000
          for: 15m
          labels: {severity: info}
          annotations:
            summary: "The traces of {{ $labels.collective }} are far behind its journal. Check the collector."
