"""What two examples share: a training loop with checkpoints, and a comparison of a killed run with an unbroken one."""

import multiprocessing
import os
import signal

import torch
from transformers import LlamaConfig, LlamaForCausalLM

STEPS, SAVE_EVERY, KILL_AT = 24, 5, 13


def train(make_loader, before_step, vocabulary, checkpoint, kill_at):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, **sizes))
    optimizer, loader = torch.optim.AdamW(model.parameters(), lr=0.01), make_loader()
    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step = saved["step"]

    batches = iter(loader)
    while step < STEPS:
        before_step(loader, step)
        model(**next(batches)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step % SAVE_EVERY == 0 or step == STEPS:
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save(states | {"step": step, "stats": loader.stats()}, checkpoint)
        if step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)


def compare_runs(folder, make_loader, vocabulary, before_step=lambda loader, step: None):
    """Returns the loader's ``stats()`` at the end of the run that was killed."""
    for name, kill_at in (("unbroken.pt", None), ("killed.pt", KILL_AT), ("killed.pt", None)):
        arguments = make_loader, before_step, vocabulary, folder / name, kill_at
        run = multiprocessing.get_context("fork").Process(target=train, args=arguments)
        run.start()
        run.join()
        if run.exitcode != (-signal.SIGKILL if kill_at else 0):
            raise SystemExit(f"The run ended with {run.exitcode}.")
    unbroken, killed = (torch.load(folder / name) for name in ("unbroken.pt", "killed.pt"))
    if not all(map(torch.equal, unbroken["model"].values(), killed["model"].values())):
        raise SystemExit("The weights differ.")
    print(f"Killed at step {KILL_AT}. After {STEPS} steps the weights are bit-identical.")
    return killed["stats"]
