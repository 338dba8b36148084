"""The product's settings, with a home that goes away with the process."""

import atexit
import os
import shutil
import tempfile

_home = os.environ["GPUFLEET_HOME"] = tempfile.mkdtemp(prefix="gpufleet-tests-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)

from fleet.settings import *  # noqa: E402, F403

PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
# Or else each new test client would list every static file.
WHITENOISE_AUTOREFRESH = True
