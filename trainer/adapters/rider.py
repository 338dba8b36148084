"""The `-m` entry point of `client`, under the name that workers of every release start."""

from .client import main

if __name__ == "__main__":
    main()
