# For promtool test rules.
rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - name: a healthy run
    interval: 1m
    input_series:
      - {series: 'rollout_acceptance_rate', values: 0.5x60}
      - {series: 'rollout_resubmission_budget_remaining', values: 300x60}
      - {series: 'rollout_resubmission_budget_limit', values: 360x60}
      - {series: 'rollout_activity{activity="generating"}', values: 1x60}
      - {series: 'rollout_activity{activity="failed"}', values: 0x60}
      - {series: 'rollout_generated_tokens_total', values: 0+1000x60}
      - {series: 'rollout_engine_up{engine="0"}', values: 1x60}
      - {series: 'rollout_trainer_wait_seconds_total', values: 0+20x60}
      - {series: 'rollout_episode_error_rate{cause="timeout"}', values: 0.1x44 0.5x15}
      - {series: 'rollout_episode_error_rate{cause="exit"}', values: 0.05x60}
    promql_expr_test:
      - expr: sum by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples: []

  - name: responses that take longer than the stall alert waits, on one engine that is slow and one that is not
    interval: 1m
    input_series:
      - {series: 'rollout_activity{activity="generating"}', values: 1x60}
      - {series: 'rollout_generated_tokens_total', values: 0x60}
      - {series: 'rollout_engine_sample_speed{engine="0"}', values: 30+0.1x60}
      - {series: 'rollout_engine_slow{engine="0"}', values: 0x60}
      - {series: 'rollout_engine_slow{engine="1"}', values: 0x5 1x55}
    promql_expr_test:
      - expr: sum by (alertname, engine) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="RolloutEngineSlow", engine="1"}', value: 1}

  - name: a model that loads for long
    interval: 1m
    input_series:
      - {series: 'rollout_acceptance_rate', values: NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN}
      - {series: 'rollout_episode_error_rate{cause="exit"}', values: NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN}
      - {series: 'rollout_activity{activity="starting"}', values: 1x60}
      - {series: 'rollout_activity{activity="generating"}', values: 0x60}
      - {series: 'rollout_generated_tokens_total', values: 0x60}
      - {series: 'rollout_engine_up{engine="0"}', values: 0x60}
    promql_expr_test:
      - expr: sum by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples: []

  - name: a trainer that is slow
    interval: 1m
    input_series:
      - {series: 'rollout_activity{activity="generating"}', values: 0x60}
      - {series: 'rollout_generated_tokens_total', values: 500x60}
      - {series: 'rollout_engine_up{engine="0"}', values: 1x60}
    promql_expr_test:
      - expr: sum by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples: []

  - name: acceptance falls to under a third
    interval: 1m
    input_series:
      - {series: 'rollout_acceptance_rate', values: 0.6x10 0.15x20}
    promql_expr_test:
      - expr: sum by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="RolloutAcceptanceCollapsing"}', value: 1}]

  - name: acceptance was never high
    interval: 1m
    input_series:
      - {series: 'rollout_acceptance_rate', values: 0.05x20}
    promql_expr_test:
      - expr: sum by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="RolloutAcceptanceCollapsing"}', value: 1}]

  - name: the budget runs down
    interval: 1m
    input_series:
      - {series: 'rollout_resubmission_budget_remaining', values: 360-30x11}
      - {series: 'rollout_resubmission_budget_limit', values: 360x11}
    promql_expr_test:
      - expr: sum by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="RolloutBudgetNearlySpent"}', value: 1}]

  - name: two causes of errors are common together, in one run of two
    interval: 1m
    input_series:
      - {series: 'rollout_episode_error_rate{instance="a", cause="timeout"}', values: 0.15x20}
      - {series: 'rollout_episode_error_rate{instance="a", cause="exit"}', values: 0.1x20}
      - {series: 'rollout_episode_error_rate{instance="b", cause="timeout"}', values: 0.15x20}
    promql_expr_test:
      - expr: sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="RolloutEpisodeErrors", instance="a"}', value: 1}]

  - name: no sample is scored
    interval: 1m
    input_series:
      - {series: 'rollout_activity{activity="generating"}', values: 1x20}
      - {series: 'rollout_generated_tokens_total', values: 0+1000x5 5000x15}
    promql_expr_test:
      - expr: sum by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 14m
        exp_samples: [{labels: '{alertname="RolloutStalled"}', value: 1}]

  - name: an engine stays out
    interval: 1m
    input_series:
      - {series: 'rollout_activity{activity="starting"}', values: 0x20}
      - {series: 'rollout_engine_up{engine="0"}', values: 1x3 0x10}
    promql_expr_test:
      - expr: sum by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="RolloutEngineDown"}', value: 1}]

  - name: the trainer mostly waits
    interval: 1m
    input_series:
      - {series: 'rollout_trainer_wait_seconds_total', values: 0+55x40}
    promql_expr_test:
      - expr: sum by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="RolloutTrainerStarved"}', value: 1}]

  - name: the run raised, and its process is gone
    interval: 1m
    input_series:
      - {series: 'rollout_activity{activity="failed"}', values: 0x5 1 stale}
    promql_expr_test:
      - expr: sum by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples: [{labels: '{alertname="RolloutFailed"}', value: 1}]
