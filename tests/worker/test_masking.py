import base64
import json

from hypothesis import given
from hypothesis import strategies as st

from worker.supervisor.masking import Masker, forms_of


def masked(secrets, *writes):
    masker = Masker(secrets)
    return b"".join([*map(masker.feed, writes), masker.finish()])


@given(
    secrets=st.lists(
        st.text("ab\n", min_size=4, max_size=7).filter(lambda text: len(text.strip()) >= 4), max_size=3
    ),
    writes=st.lists(st.text("abc\n", max_size=9).map(str.encode), max_size=12),
)
def test_how_the_output_is_cut_up_makes_no_difference_and_no_secret_is_left(secrets, writes):
    whole, log = b"".join(writes), masked(secrets, *writes)
    forms = [form for secret in secrets for form in forms_of(secret)]
    assert log == masked(secrets, whole)
    assert not any(form in log for form in forms)
    assert log == whole or any(form in whole for form in forms)


def test_a_secret_is_masked_as_programs_commonly_print_it():
    secret = 'first line "é"\nsecond/line'
    printed = [
        secret,
        repr(secret),
        json.dumps(secret),
        "second/line",
        base64.b64encode(secret.encode()).decode(),
    ]
    assert masked([secret], " ".join(printed).encode()).rstrip(b"=") == b"*** '***' \"***\" *** ***"


def test_a_secret_is_masked_in_a_url():
    assert masked(["a b/c+d="], b"a%20b/c%2Bd%3D a+b%2Fc%2Bd%3D a%20b%2Fc%2Bd%3D") == b"*** *** ***"


def test_output_waits_only_while_it_could_be_a_secret():
    masker = Masker(["hunter2"])
    assert [masker.feed(part) for part in (b"step 1", b" hun", b"gry\n")] == [b"step 1", b" ", b"hungry\n"]
