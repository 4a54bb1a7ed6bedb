"""`accelerate launch launch/train.py FLAGS` is `distill train FLAGS` on any number of processes."""

from distill.cli import train
from distill.cli.options import run_command

if __name__ == "__main__":
    run_command(train)
