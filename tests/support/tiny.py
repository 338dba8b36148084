"""Models small enough to train in a test."""


def save_tiny_model(folder, *args, **config):
    # Only here, as torch takes seconds to import.
    from trainer.selftest.models import save_model

    return save_model(folder, *args, **config)
