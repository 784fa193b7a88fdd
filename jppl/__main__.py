"""`python -m jppl` is the `jppl` program."""

from jppl._cli import run_program

if __name__ == "__main__":
    run_program()
