# Prometheus alert rules for nodes that are scraped as the job "bruit".
groups:
  - name: bruit
    rules:
      - alert: BruitDown
        expr: up{job="bruit"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer, or one of its shards is stuck."

      - alert: BruitAlone
        expr: bruit_ready == 0 unless on (job, instance) bruit_lane_cut_off == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has a lane with no neighbour."
          description: Run `bruit doctor` there, with the node's config.

      - alert: BruitClusterSplit
        expr: |
          max by (job, cluster_name) (bruit_beacon * on (job, instance) group_left (cluster_name) bruit_node_info)
          != min by (job, cluster_name) (bruit_beacon * on (job, instance) group_left (cluster_name) bruit_node_info)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The nodes of {{ $labels.cluster_name }} show different beacons: they form islands."

      - alert: BruitMessagesMissed
        expr: increase(bruit_gossip_gaps_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "Subscribers on {{ $labels.instance }} have missed messages."
          description: It was cut off, or too slow, for longer than its neighbours' retention reaches.

      - alert: BruitJobsLost
        expr: increase(bruit_interest_lost_jobs_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has announced jobs that may not have reached a worker."
          description: A relay crashed or was cut off. The notices on $BRUIT.gap name the queue groups.

      - alert: BruitRetentionShort
        expr: bruit_lane_retention_seconds < 3 and min_over_time(bruit_lane_retention_bytes[5m]) > 16777216
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} holds too little of lane {{ $labels.lane }} to repair a neighbour's failure."
          description: Raise retention_bytes.

      - alert: BruitShardBusy
        expr: rate(bruit_shard_busy_seconds_total[5m]) > 0.85
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} is nearly out of CPU."
          description: Remove this rule for nodes that use xdp_busy_poll, whose shards never rest.

      - alert: BruitPublishersThrottled
        expr: avg_over_time(bruit_lane_throttled[5m]) > 0.5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A slow node is holding back the publishers on {{ $labels.instance }}."
          description: Look for the node whose bruit_lane_max_lag_seconds is high.

      - alert: BruitQueueFull
        expr: bruit_queue_depth > 0.8 * bruit_queue_capacity
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The queue {{ $labels.queue }} of {{ $labels.instance }} is nearly full."

      - alert: BruitKernelDrops
        expr: rate(bruit_io_drops_total{reason="receive_buffer_full"}[5m]) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The kernel of {{ $labels.instance }} is dropping datagrams."
          description: Raise net.core.rmem_max and socket_buffer, or add shards.

      - alert: BruitNeighboursFailing
        expr: increase(bruit_neighbor_downs_total{reason="failed"}[10m]) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps losing neighbours."

      - alert: BruitUdpBlocked
        expr: sum by (job, instance) (bruit_lane_udp_blocked_links) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has links on TCP because UDP does not get through."

      - alert: BruitGatewayLagging
        expr: bruit_gateway_lag_seconds > 2
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is behind in sending to {{ $labels.peer_cluster }}."

      - alert: BruitCutOff
        expr: max by (job, instance) (bruit_lane_cut_off) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has no link to its backbone or gateways."

      - alert: BruitGrantRefusals
        expr: sum by (job, peer_cluster) (increase(bruit_grant_refusals_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.peer_cluster }} keeps going beyond its grant."
          description: The relay's log says how.

      # A leaf that has only moved to other relays is not lost.
      - alert: BruitGatewayLost
        expr: |
          sum by (job, instance, peer_cluster) (bruit_gateway_lanes offset 10m)
          unless on (job, peer_cluster) sum by (job, peer_cluster) (bruit_gateway_lanes)
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has lost its gateways to {{ $labels.peer_cluster }}."

      - alert: BruitPeersRefused
        expr: increase(bruit_link_drops_total{reason=~"unknown_key|mismatch"}[5m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A node with another key or other settings keeps dialling {{ $labels.instance }}."
          description: The log names it.

      - alert: BruitReloadFailed
        expr: bruit_last_reload_successful == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused its config, and would not start with it."
          description: "`bruit status` gives the reason."

      - alert: BruitRetainedStoreFilling
        expr: bruit_retained_bytes > 0.9 * bruit_retained_limit_bytes
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is about to refuse new retained values."
          description: Delete some, or raise retained_bytes on every node.

      - alert: BruitLedgerStalled
        expr: bruit_dlt_stalled == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The ledger relay on {{ $labels.instance }} has stopped following the chain."
          description: "Its peers are ahead, or it has no upstream. `bruit status` shows where each stands."

      - alert: BruitLedgerBehind
        expr: bruit_dlt_head_age_seconds > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The newest ledger block on {{ $labels.instance }} is over a minute old."

      - alert: BruitLedgerStorageFailing
        expr: increase(bruit_dlt_storage_errors_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot read or write its block log."
