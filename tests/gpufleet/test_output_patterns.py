import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet import output_patterns
from gpufleet.errors import InvalidInput
from gpufleet.spec import JobSpec

FILES = ("a.csv", "out/final/m.pt", "out/checkpoint-1/m.pt", "deep/out/x")


@pytest.mark.parametrize(
    ("patterns", "kept"),
    [
        (["out/"], [1, 2, 3]),
        (["./out"], [1, 2]),
        (["."], [0, 1, 2, 3]),
        (["out/", "!out/checkpoint-*"], [1, 3]),
        (["!out/checkpoint-*"], [0, 1, 3]),
        (["!checkpoint-*/"], [0, 1, 3]),
        (["*", "!out/checkpoint-*"], [0, 1, 3]),
        (["*.pt", "!out/checkpoint-*"], [1]),
        (["!out/", "final/"], [0, 1]),
    ],
)
def test_the_last_pattern_that_matches_a_file_or_its_folder_decides(patterns, kept):
    compiled = output_patterns.Patterns(JobSpec.parse({"command": "true", "outputs": patterns}).outputs)
    assert [at for at, path in enumerate(FILES) if compiled.keep(path)] == kept


@pytest.mark.parametrize(
    "job",
    [
        {"outputs": ["../results"]},
        {"outputs": ["$GPUFLEET_OUTPUT_DIR"]},
        {"outputs": ["# a comment"]},
        {"outputs": ["out"], "workdir": "/nfs"},
        {"resume_workdir": True, "workdir": "/nfs"},
        {"resume_workdir": True, "outputs": []},
    ],
)
def test_a_setting_that_could_have_no_effect_is_refused(job):
    with pytest.raises(InvalidInput, match=r"outputs|resume_workdir"):
        JobSpec.parse({"command": "true", **job})


@given(st.lists(st.text("a*/![]\\.-# ", max_size=6), min_size=1, max_size=3))
def test_patterns_are_refused_or_usable(patterns):
    try:
        spec = JobSpec.parse({"command": "true", "outputs": patterns})
    except InvalidInput:
        return
    assert output_patterns.Patterns(spec.outputs).keep("a/a") in (True, False)
