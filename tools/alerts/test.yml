# Run with `promtool test rules test.yml`.
rule_files: [bruit.yml]
tests:
  - name: beacons differ between clusters, and within one only when it has split
    interval: 1m
    input_series:
      - { series: 'bruit_node_info{job="bruit",instance="a",cluster_name="eu"}', values: 1x20 }
      - { series: 'bruit_node_info{job="bruit",instance="b",cluster_name="eu"}', values: 1x20 }
      - { series: 'bruit_node_info{job="bruit",instance="c",cluster_name="us"}', values: 1x20 }
      - { series: 'bruit_beacon{job="bruit",instance="a"}', values: 7x20 }
      - { series: 'bruit_beacon{job="bruit",instance="b"}', values: 7x10 8x9 }
      - { series: 'bruit_beacon{job="bruit",instance="c"}', values: 9x20 }
    alert_rule_test:
      - { eval_time: 10m, alertname: BruitClusterSplit, exp_alerts: [] }
      - eval_time: 15m
        alertname: BruitClusterSplit
        exp_alerts:
          - exp_labels: { severity: critical, job: bruit, cluster_name: eu }
            exp_annotations:
              summary: "The nodes of eu show different beacons: they form islands."

  - name: a gateway is missed only when no other leads to its cluster
    interval: 1m
    input_series:
      - { series: 'bruit_gateway_lanes{job="bruit",instance="a",peer="1",peer_cluster="us"}', values: 8x12 stale }
      - { series: 'bruit_gateway_lanes{job="bruit",instance="a",peer="2",peer_cluster="us"}', values: 8x18 stale }
    alert_rule_test:
      - { eval_time: 17m, alertname: BruitGatewayLost, exp_alerts: [] }
      - eval_time: 22m
        alertname: BruitGatewayLost
        exp_alerts:
          - exp_labels: { severity: warning, job: bruit, instance: a, peer_cluster: us }
            exp_annotations:
              summary: "a has lost its gateways to us."

  - name: a ledger relay that waits out a fork raises no alarm, and one that stays stalled does
    interval: 1m
    input_series:
      - { series: 'bruit_dlt_stalled{job="bruit",instance="a"}', values: 0 1 0 0 1 1 1 }
    alert_rule_test:
      - { eval_time: 2m, alertname: BruitLedgerStalled, exp_alerts: [] }
      - eval_time: 6m
        alertname: BruitLedgerStalled
        exp_alerts:
          - exp_labels: { severity: critical, job: bruit, instance: a }
            exp_annotations:
              summary: "The ledger relay on a has stopped following the chain."
              description: "Its peers are ahead, or it has no upstream. `bruit status` shows where each stands."
