"""Which job of a sweep is called best."""

import pytest

from gpufleet.ranking import default_metric, direction_of
from tests.fleet.standins import plan


@pytest.fixture
def swept(api, host):
    """Runs a sweep whose jobs write these metrics files, and end for these reasons."""

    def run(files, reasons=(), **job):
        node = host()
        sweep = api.post("/sweeps", {"command": "f {n}", "sweep": {"n": f"1..{len(files)}"}, **job}).json()
        plan()
        node.start()
        for at, (job_id, text) in enumerate(zip(sweep["job_ids"], files, strict=True)):
            node.report(job_id, metrics=text.encode() + b"\n")
            node.end(job_id, reasons[at] if reasons else "completed", metrics=text.encode() + b"\n")
        return api.get(f"/sweeps/{sweep['id']}").json(), api.page(f"/sweeps/{sweep['id']}")

    return run


def places(sweep):
    return [one["params"]["n"] for one in sweep["leaderboard"]]


def test_a_run_that_went_nan_shows_it_and_comes_last(swept):
    sweep, page = swept(['{"loss": 0.1}\n{"loss": NaN}', '{"loss": NaN}\n{"loss": 2}\n{"loss": null}', "{}"])
    assert places(sweep) == [2, 3, 1] and sweep["best_job_id"] == sweep["job_ids"][1]
    assert sweep["leaderboard"][-1]["non_finite"] == ["loss"] and ">NaN<" in page


def test_no_job_that_failed_or_was_cancelled_is_best(swept):
    sweep, page = swept(['{"loss": 1}', '{"loss": 2}'], ["exit_code", "cancelled"])
    assert sweep["best_job_id"] is None and 'id="best"' not in page


def test_the_direction_of_an_unknown_metric_is_not_guessed(swept):
    sweep, page = swept(['{"yield": 1}', '{"yield": 2}'])
    assert (sweep["direction"], sweep["best_job_id"]) == (None, None) and "no job is called best" in page


def test_a_goal_names_the_metric_and_the_direction(swept, api):
    files = ['{"loss": 1, "val": {"yield": 1}}', '{"loss": 2, "val": {"yield": 2}}']
    sweep, page = swept(files, goal={"metric": "val.yield", "direction": "max"})
    assert (
        places(sweep) == [2, 1] and sweep["best_job_id"] == sweep["job_ids"][1] and "higher is better" in page
    )
    assert api.browser.get("/curves", {"jobs": sweep["job_ids"][0]}).json()["series"]["val.yield"]
    assert 'value="val.yield=max"' in api.page(f"/submit?sweep={sweep['id']}")


@pytest.mark.parametrize(
    ("names", "direction"),
    [
        ("top1 dice psnr val/acc eval_accuracy mAP50 mIoU f1_score valAcc rougeL", "max"),
        ("iou_loss top1_error eval/wer val_loss reward_loss", "min"),
        ("grad_accum learning_rate heatmap yield previous", None),
    ],
)
def test_a_direction_is_known_by_whole_words(names, direction):
    assert {name: direction_of(name) for name in names.split()} == dict.fromkeys(names.split(), direction)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["Loss/train", "Accuracy/val", "Loss/val"], "Loss/val"),
        (["train_loss", "loss", "eval_loss", "eval/aux_loss"], "eval_loss"),
        (["epoch", "train_loss", "loss"], "loss"),
        (["top1", "lr"], "top1"),
    ],
)
def test_with_no_goal_a_validation_loss_ranks_however_it_is_named(names, chosen):
    assert default_metric(names) == chosen
