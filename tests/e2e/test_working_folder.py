"""What a job writes in its own folder is kept, comes back when asked, or stays on its host for a time."""

import io
import json
import os
import re
import stat
import zipfile

import pytest
from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.lab import Lab, gate
from tests.support.tiny import save_tiny_model
from tests.support.waiting import until
from worker.launch import staging

TRAINER = """
import sys, time
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Slowly(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        print("step", state.global_step, flush=True)
        time.sleep(600 if state.global_step == 12 and not last else 0)


rows = [{"input_ids": [n, n + 1, n + 2], "labels": [n, n + 1, n + 2]} for n in range(64)]
arguments = TrainingArguments(
    "out", max_steps=20, save_steps=5, save_total_limit=2, learning_rate=3e-3, use_cpu=True, report_to=[]
)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Slowly()])
last = get_last_checkpoint("out")
trainer.train(resume_from_checkpoint=last)
trainer.save_model("out/final")
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), env={"GPUFLEET_MAX_WORKDIR": "2MiB"}) as lab:
        for name in ("ash", "birch"):
            lab.add_worker(name, "--simulate", "a100:81920")
        yield lab
    staging.remove_tree(lab.folder)  # It holds a folder that is too deep for pytest's own clean-up.


def run(lab, folder, script, *options):
    words = ["run", "--json", "--code", folder, "--node", "ash", *options, "--", script]
    return lab.ended(json.loads(lab.cli(*words).stdout)["id"])


def is_tidy(lab):
    return not any(
        any((lab.folder / name / top).iterdir()) for name in lab.workers for top in ("launches", "trash")
    )


def test_new_and_changed_files_are_kept_whatever_gitignore_says_but_not_code_or_caches(lab, tmp_path):
    for name, text in {".gitignore": "out/", "same.py": "", "changed.txt": "old"}.items():
        (tmp_path / name).write_text(text)
    script = """
        mkdir -p out __pycache__ env/lib .cache ../results
        echo beside > ../data/made
        echo model > out/model.pt; printf new > changed.txt
        touch __pycache__/a.pyc env/pyvenv.cfg env/lib/b.py .cache/c; echo up > ../results/table
        echo plain > $GPUFLEET_OUTPUT_DIR/plain"""
    job = run(lab, tmp_path, script)
    assert lab.files(job["id"]) == {
        "workdir/out/model.pt": b"model\n",
        "workdir/changed.txt": b"new",
        "beside-workdir/results/table": b"up\n",
        "beside-workdir/data/made": b"beside\n",
        "plain": b"plain\n",
    }
    narrowed = lab.files(run(lab, tmp_path, script, "--outputs", "*.pt")["id"])
    assert set(lab.files(job["id"])) - set(narrowed) == {"workdir/changed.txt"}
    assert set(lab.files(run(lab, tmp_path, script, "--outputs", "")["id"])) == {"plain"}
    child = lab.run(f"cat $GPUFLEET_INPUT_DIR/{job['id']}/workdir/out/model.pt", after=[job["id"]])
    assert child["log"] == "model\n" and lab.files(child["id"]) == {}
    lab.cli("delete-files", job["id"])
    late = lab.run("true", after=[job["id"]])["id"]
    assert "has had its files deleted" in lab.cli("status", late).stdout


def test_a_kept_link_brings_what_it_leads_to(lab):
    script = """
        mkdir -p runs/8 runs/9 runs/10 .cache; for n in 8 9 10; do echo $n > runs/$n/model; done
        echo cached > .cache/blob; ln -s .cache/blob best.pt
        ln -s runs/9 final; ln -s $PWD/runs/10 $GPUFLEET_OUTPUT_DIR/last"""
    job = lab.run(script, outputs=["final/", "best.pt"])["id"]
    assert {path for path in lab.files(job) if "runs" in path} == {
        "workdir/runs/9/model",
        "workdir/runs/10/model",
    }
    child = lab.run(f"cd $GPUFLEET_INPUT_DIR/{job}/workdir; cat best.pt final/model", after=[job])
    assert child["log"] == "cached\n9\n"


def test_code_that_a_job_moved_does_not_come_back_unless_it_starts_fresh(lab, tmp_path):
    (tmp_path / "todo").touch()
    job = run(lab, tmp_path, "ls; mv todo done 2> /dev/null; exit 1", "--resume-workdir", "--retries", 2)[
        "id"
    ]
    lab.cli("retry", job, "--fresh")
    lab.wait_for(job, lambda job: job["attempts"][4:])
    assert [lab.log(job, attempt=number) for number in (1, 2, 3, 4)] == [
        b"todo\n",
        b"done\n",
        b"done\n",
        b"todo\n",
    ]


def test_a_pattern_that_matches_nothing_loses_nothing(lab, tmp_path):
    job = lab.run("mkdir output; echo model > output/model.pt", outputs=["outptu/"])
    assert "outptu/ matched nothing" in lab.events(job["id"]) and lab.files(job["id"]) == {}
    failed = lab.run("echo 1 > model.pt; exit 1", outputs=["*.tp"], resume_workdir=True, retries=1)
    assert "gets 0 files back" in lab.events(failed["id"]) and failed["attempts"][0]["kept"]
    lab.cli("download", job["id"], "--out", tmp_path)
    assert (tmp_path / "workdir/output/model.pt").read_text() == "model\n"


def test_files_over_the_limit_stay_on_the_host_and_can_be_fetched(lab, browser):
    job = lab.run("echo small > small; head -c 3000000 /dev/zero > large", resources={"node": "birch"})
    [kept] = job["attempts"][0]["kept"]
    assert (job["state"], kept["node"], kept["files"], kept["size_bytes"]) == (
        "succeeded",
        "birch",
        1,
        3000000,
    )
    assert "stays on birch for 14 d" in lab.events(job["id"]) and "workdir/large" in lab.events(job["id"])
    assert (
        set(lab.files(job["id"])) == {"workdir/small"}
        and "kept on birch" in lab.cli("files", job["id"]).stderr
    )
    assert "left some files on its node" in lab.events(lab.run("true", after=[job["id"]])["id"])
    lab.workers["birch"].kill()
    lab.workers["birch"].start()
    page = log_in(browser, lab)
    page.goto(f"/jobs/{job['id']}")
    page.get_by_role("button", name="Fetch").click()
    expect(page.locator("#events")).to_contain_text("kept on birch have arrived")
    assert lab.files(job["id"])["workdir/large"] == bytes(3000000)
    until(lambda: not any(lab.folder.glob(f"birch/kept/job-{job['id']}.*")))


def test_kept_files_go_once_their_time_is_up(new_lab):
    lab = new_lab(env={"GPUFLEET_MAX_WORKDIR": "1MiB", "GPUFLEET_KEEP_ON_HOST": "2s"})
    lab.add_worker("ash")
    job = lab.run("head -c 3000000 /dev/zero > large")["id"]
    until(lambda: any((lab.folder / "ash" / "kept").iterdir()))
    until(lambda: not any((lab.folder / "ash" / "kept").iterdir()))
    assert "no files left on a node" in lab.cli("fetch", job, check=False).stderr


def test_links_and_modes_arrive_and_the_hosts_folder_is_deleted(lab, tmp_path):
    job = lab.run("""
        cd $GPUFLEET_OUTPUT_DIR; mkdir -p wandb/run-1; echo log > wandb/run-1/debug.log; mkfifo pipe
        ln -s run-1 wandb/latest-run; ln -s $PWD/wandb/run-1/debug.log wandb/debug.log
        ln -s /etc/passwd outward; echo true > tool; chmod +x tool""")["id"]
    assert "outward (a link out of the folder, to /etc/passwd), pipe" in lab.events(job)
    assert lab.job(job)["attempts"][0]["kept"] == []
    lab.cli("download", job, "--out", tmp_path)
    assert os.readlink(tmp_path / "wandb/latest-run") == "run-1" and os.access(tmp_path / "tool", os.X_OK)
    assert (tmp_path / "wandb/latest-run/debug.log").read_text() == (tmp_path / "wandb/debug.log").read_text()
    zipped = zipfile.ZipFile(io.BytesIO(lab.http.get(f"/jobs/{job}/artifacts.zip").content))
    assert stat.S_ISLNK(zipped.getinfo("wandb/latest-run").external_attr >> 16)
    until(lambda: is_tidy(lab))
    assert not any(lab.folder.glob(f"*/kept/job-{job}.*"))


@pytest.mark.parametrize(
    ("script", "state", "says"),
    [
        (
            "rm -r $OUT; cd $CKPT; mkdir s; touch s/manifest.json; ln -s s latest; sleep 1; exit 1",
            "failed",
            "",
        ),
        ("cd $OUT; mkdir a; echo 1 > a/b; ln -s a c; ln -s loop loop; chmod -R a-w .", "succeeded", ""),
        (
            "cd $OUT; mkdir -p $(printf 'd/%.0s' $(seq 1100)); echo 1 > top",
            "succeeded",
            "over 1,000 characters",
        ),
        ("rm -r $OUT $CKPT $PWD; ln -s /etc $OUT; touch $CKPT", "succeeded", ""),
    ],
)
def test_a_job_ends_whatever_it_does_to_its_folders(lab, script, state, says):
    job = lab.run(f"OUT=$GPUFLEET_OUTPUT_DIR CKPT=$GPUFLEET_CHECKPOINT_DIR; {script}")
    assert job["state"] == state and says in lab.events(job["id"])
    assert "passwd" not in lab.files(job["id"])
    until(lambda: is_tidy(lab))
    assert not any("Traceback" in worker.output for worker in lab.workers.values())


def test_names_that_collide_once_escaped_are_both_kept_and_come_back_as_they_were(lab):
    script = r"""
        [ $GPUFLEET_ATTEMPT = 2 ] && exec cat "$(printf 'a\nb')" 'a\nb' "$(printf '\377')"
        echo 1 > "$(printf 'a\nb')"; echo 2 > 'a\nb'; echo 3 > "$(printf '\377')"
        mkdir $GPUFLEET_OUTPUT_DIR/workdir; echo 4 > $GPUFLEET_OUTPUT_DIR/workdir/'a\nb'; exit 1"""
    job = lab.run(script, retries=1, resume_workdir=True)
    assert job["log"] == "1\n2\n3\n" and "another's name once escaped" in lab.events(job["id"])
    assert sorted(lab.files(job["id"], attempt=1).values()) == [b"1\n", b"2\n", b"3\n", b"4\n"]


def test_a_restarted_job_names_the_option_and_every_attempts_files_can_be_reached(lab, browser, tmp_path):
    job = lab.run("ls; echo $GPUFLEET_ATTEMPT > note; [ $GPUFLEET_ATTEMPT = 2 ]", retries=1)
    assert job["log"] == "" and "resume_workdir" in lab.events(job["id"])
    lab.cli("download", job["id"], "--attempt", 1, "--out", tmp_path)
    assert (tmp_path / "workdir/note").read_text() == "1\n"
    page = log_in(browser, lab)
    page.goto(f"/jobs/{job['id']}")
    for link in ("attempt 1", "workdir/", "note"):
        page.get_by_role("link", name=link, exact=True).click()
    expect(page.locator("#text")).to_have_text("1")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete its files").click()
    expect(page.locator("#events")).to_contain_text("deleted by admin")
    assert lab.files(job["id"]) == lab.files(job["id"], attempt=1) == {}


def test_a_folder_comes_back_with_its_times_and_links_and_a_retry_can_leave_a_part_out(lab, browser):
    script = """
        echo $(ls -t out) / $(readlink latest) / $(ls $GPUFLEET_CHECKPOINT_DIR)
        [ $GPUFLEET_ATTEMPT = 1 ] || exit 1
        mkdir out; for n in b c a; do head -c 1000000 /dev/urandom > out/$n; sleep 0.05; done
        ln -s out/a latest; touch $GPUFLEET_CHECKPOINT_DIR/state; exit 1"""
    job = lab.run(script, resume_workdir=True)["id"]
    lab.cli("retry", job)

    def attempt(number):
        lab.wait_for(job, lambda job: len(job["attempts"]) == number and job["state"] == "failed")
        return lab.log(job).decode().splitlines()[-1]

    assert attempt(2) == "a c b / out/a / state"
    assert "it has checkpoint/state" in lab.cli("retry", job, "--without", "out/z", check=False).stderr
    lab.cli("retry", job, "--without", "out/c")
    assert attempt(3) == "a b / out/a / state"
    page = log_in(browser, lab)
    page.goto(f"/jobs/{job}")
    page.fill("#without", "checkpoint/state")
    page.locator("#retry-without button").click()
    assert attempt(4) == "a b / out/a /"
    lab.cli("retry", job, "--fresh")
    assert attempt(5) == "/ /"


def test_an_unchanged_trainer_script_is_preempted_and_resumes_on_another_worker(lab, tmp_path):
    import torch
    import transformers

    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "train.py").write_text(TRAINER)
    base = save_tiny_model(tmp_path / "base")
    options = [
        "--code",
        tmp_path / "code",
        "--gpus",
        1,
        "--preemptible",
        "--resume-workdir",
        "--priority",
        10,
    ]
    job = json.loads(lab.cli("run", "--json", *options, "python", "train.py", base).stdout)["id"]
    lab.printed(job, "step 12")
    [first] = lab.job(job)["attempts"][0]["nodes"]
    urgent = lab.submit(gate(tmp_path / "go"), resources={"gpus": 1, "node": first})
    ended = lab.ended(job, 300)
    (tmp_path / "go").touch()
    assert [(one["reason"], one["nodes"] == [first]) for one in ended["attempts"]] == [
        ("preempted", True),
        ("completed", False),
    ]
    assert re.findall(rb"step (\d+)\n", lab.log(job)) == [b"%d" % step for step in range(10, 20)]
    lab.cli("download", job, "workdir/out/final", "--out", tmp_path / "got")
    trained, untrained = map(
        transformers.AutoModelForCausalLM.from_pretrained, (tmp_path / "got/workdir/out/final", base)
    )
    row = torch.tensor([[7, 8, 9]])
    assert trained(row, labels=row).loss < untrained(row, labels=row).loss
    lab.ended(urgent)
