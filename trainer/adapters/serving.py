"""The `-m` entry point of `base_process`, under the name that workers of every release start."""

from .base_process import main

if __name__ == "__main__":
    main()
