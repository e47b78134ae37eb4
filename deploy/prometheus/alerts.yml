groups:
  - name: rollout-service
    rules:
      - alert: RolloutAcceptanceCollapsing
        expr: >
          rollout_acceptance_rate < 0.1
          or rollout_acceptance_rate < max_over_time(rollout_acceptance_rate[1h]) / 3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The filters keep {{ $value | humanizePercentage }} of groups.
          action: Read the reasons on the status page. For all right, use harder prompts; for all wrong, check the reward.

      - alert: RolloutBudgetNearlySpent
        expr: rollout_resubmission_budget_remaining / rollout_resubmission_budget_limit < 0.2
        labels: {severity: critical}
        annotations:
          summary: The present batch has {{ $value | humanizePercentage }} of its resubmission budget left.
          action: Mend what the filters reject, or raise budget.max_resubmissions. Running again resumes.

      - alert: RolloutEpisodeErrors
        expr: sum without (cause) (rollout_episode_error_rate) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of samples end in a time-out, an exception or another error."
          action: Read the causes on the status page. Such samples are trained on, so mend any cause that is not the policy's.

      - alert: RolloutStalled
        expr: >
          increase(rollout_generated_tokens_total[5m]) == 0
          and ignoring (activity) min_over_time(rollout_activity{activity="generating"}[5m]) == 1
          unless ignoring (engine) changes(rollout_engine_sample_speed[5m]) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: There is work, and no token has been made and no sample scored for over five minutes.
          action: Run rollout-service status to see whether engines or rewards are awaited, then read run_dir/logs.

      - alert: RolloutEngineDown
        expr: rollout_engine_up == 0 unless ignoring (engine, activity) rollout_activity{activity="starting"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Engine {{ $labels.engine }} has been out for five minutes.
          action: Its cause is on the status page. Mend its node, or replace it with add-engine and drain-engine.

      - alert: RolloutEngineSlow
        expr: avg_over_time(rollout_engine_slow[5m]) > 0.5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Engine {{ $labels.engine }} runs at under a third of the others' speed, and gets little work.
          action: Look for throttling or another process on its GPUs, or replace it with add-engine and drain-engine.

      - alert: RolloutTrainerStarved
        expr: rate(rollout_trainer_wait_seconds_total[10m]) > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The trainer waits for batches {{ $value | humanizePercentage }} of the time.
          action: The status page names the bottleneck. Add engines or reward processes, or raise batch.max_staleness.

      - alert: RolloutFailed
        expr: max_over_time(rollout_activity{activity="failed"}[15m]) == 1
        labels: {severity: critical}
        annotations:
          summary: The run has raised, and its job has ended or is about to.
          action: The end of the job's log has the cause and what to change. Running again resumes.
