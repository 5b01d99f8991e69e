"""A user's training script: `python scripts.py LR SCHEDULER SEED DIR HABIT`. It starts at once."""

# ruff: noqa: PTH102, PTH110, PTH123
import math
import os
import random
import sys
import time


def loss(lr, scheduler, seed):
    luck = random.Random(f"{lr} {scheduler} {seed}").gauss(0, 0.02)
    return 1 + 0.3 * (scheduler != "good") + min(2, 0.3 * (math.log10(lr) + 2) ** 2) + luck


def hang(folder):
    """With a grandchild that has left our session, and ignores SIGTERM."""
    import subprocess

    code = "import signal, time; signal.signal(15, signal.SIG_IGN); print(); time.sleep(200)"
    child = subprocess.Popen([sys.executable, "-uc", code], start_new_session=True, stdout=-1)
    child.stdout.readline()
    with open(f"{folder}/pids", "w") as file:
        file.write(f"{os.getpid()} {child.pid}")
    time.sleep(200)


def main(lr, scheduler, seed, folder, habit):
    with open("calls", "a") as file:
        file.write(f"{scheduler} {lr} {seed} {os.environ.get('CUDA_VISIBLE_DEVICES')}\n")
    lr = float(lr)
    value = 0.5 if habit == "constant" else loss(lr, scheduler, int(seed))
    if habit == "crashes" or (habit == "crashes-when-high" and lr > 0.05):
        raise ZeroDivisionError("the user's own mistake")
    if habit == "hangs" or (folder.endswith("/5") and os.path.exists("hang")):
        hang(folder)
    if habit == "logs":
        with open(f"{folder}/metrics.csv", "w") as file:
            file.write(f"step,val_loss\n1,9\n2,{value!r}\n")
        value = 7
    for fold in range(2 * (habit == "folds")):
        os.mkdir(f"{folder}/{fold}")
        with open(f"{folder}/{fold}/metrics.csv", "w") as file:
            file.write(f"epoch,val_loss\n1,{fold + 5}\n")
    if habit == "saves":
        os.mkdir(f"{folder}/checkpoint-5")
        with open(f"{folder}/checkpoint-5/trainer_state.json", "w") as file:
            history = '[{"step": 5, "eval_loss": 7}]'
            file.write(f'{{"global_step": 5, "max_steps": 9, "log_history": {history}}}')
    if habit != "silent":
        print(f"epoch 1 val_loss: 9\nepoch 2 val_loss: {value!r}\nbest val loss 0.001")


if __name__ == "__main__":
    main(*sys.argv[1:])
