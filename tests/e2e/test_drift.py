"""The alert on shifted answers, on three days of simulated traffic."""

import subprocess

import numpy as np
import yaml

from tests.support import ROOT, program

STEPS, CHANGE = 3 * 288, 2 * 288 + 150  # of five minutes


def series_of(name, rate, seed, doubles=False, collapses=False):
    """Both the traffic and its mix follow the hour. The server restarts once."""
    rng, cycle = np.random.default_rng(seed), np.sin(np.arange(STEPS) * 2 * np.pi / 288)
    is_late, images = np.arange(STEPS) >= CHANGE, rng.poisson(rate * (1 + 0.7 * cycle))
    rare = rng.binomial(images, 0.08 * (1 + 0.6 * cycle) * (1 + doubles * is_late))
    unsure = rng.binomial(images, np.where(is_late * collapses, 0.98, 0.7))
    counts = {
        "images_total{": images,
        'predictions_total{label="nsfw",': rare,
        'predictions_total{label="safe",': images - rare,
        "best_score_count{": images,
        'best_score_bucket{le="0.9",': unsure,
    }
    for start, each in counts.items():
        totals = np.concatenate([part.cumsum() for part in np.split(each, [400])])
        yield {
            "series": f'servekit_{start}model_name="{name}"}}',
            "values": " ".join(map(str, totals)),
        }


def test_the_alert_fires_within_an_hour_of_a_shift_and_not_before(tmp_path):
    groups = yaml.safe_load((ROOT / "deploy/monitoring/alerts.yaml").read_text())["groups"]
    (tmp_path / "rules.yaml").write_text(yaml.dump({"groups": groups[-1:]}))
    series = [
        e
        for n, rate in enumerate([0.2, 3, 30, 300, 3000, 10**5] * 3)
        for e in series_of(f"steady{n}", rate, n)
    ]
    series += [
        *series_of("doubled", 300, 0, doubles=True),
        *series_of("collapsed", 300, 1, collapses=True),
    ]

    def fired_by(step, *names):
        return {
            "expr": 'group by (model_name) (max_over_time(ALERTS{alertstate="firing"}[3d]))',
            "eval_time": f"{5 * step}m",
            "exp_samples": [{"labels": f'{{model_name="{each}"}}', "value": 1} for each in names],
        }

    checks = [
        fired_by(CHANGE),
        *(fired_by(e, "collapsed", "doubled") for e in (CHANGE + 11, STEPS - 1)),
    ]
    test = {"interval": "5m", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "test.yaml").write_text(
        yaml.dump({"rule_files": ["rules.yaml"], "evaluation_interval": "5m", "tests": [test]})
    )
    subprocess.run([program("promtool"), "test", "rules", "test.yaml"], cwd=tmp_path, check=True)
