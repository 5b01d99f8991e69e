"""What the stored studies of a function and of a command train."""

import math
import os
import random
import signal
import sys


def train(params):
    if params["seed"] == 1002 and os.environ.get("INTERRUPT"):
        raise KeyboardInterrupt
    lr, name = params["lr"], params["scheduler"]
    if lr > 5:
        return math.nan
    luck = random.Random(f"{lr} {name} {params['seed']}").gauss(0, 0.02)
    return 1 + 0.3 * (name != "good") + min(2, 0.3 * (math.log10(lr) + 2) ** 2) + luck


if __name__ == "__main__":
    lr, name, seed = sys.argv[1:]
    try:
        print("val_loss", train({"lr": float(lr), "scheduler": name, "seed": int(seed)}))
    except KeyboardInterrupt:
        os.kill(os.getppid(), signal.SIGINT)
        signal.pause()
