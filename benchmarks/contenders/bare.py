"""The limit: a tuned PyTorch loop, one process of one thread per core, that keeps no ledger and no checkpoint."""

import multiprocessing
import os

import numpy as np
import torch
from torch import nn
from workload import BATCH, RATE, Workload, announce, loss_sum


def work(rank: int, job: Workload, sums: torch.Tensor, losses: torch.Tensor, barrier) -> None:
    (x, y), (x_test, y_test), model, count = job.arrays("train"), job.arrays("test"), job.build(), len(sums)
    parameters, rng = list(model.parameters()), np.random.default_rng(0)
    flat = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(flat, parameters)
    for _ in range(job.rounds):
        start = flat.clone()
        sums[rank] = 0
        model.train()
        for client in rng.permutation(job.clients)[: job.per_round][rank::count]:
            flat.copy_(start)
            order = torch.randperm(job.each) + client * job.each
            for batch in order.split(BATCH):
                inputs = x.permute(0, 2, 3, 1).index_select(0, batch).permute(0, 3, 1, 2)
                gradients = torch.autograd.grad(nn.functional.cross_entropy(model(inputs), y[batch]), parameters)
                with torch.no_grad():
                    torch._foreach_add_(parameters, gradients, alpha=-RATE)
            sums[rank] += flat
        barrier.wait()
        flat.copy_(sums.sum(dim=0) / job.per_round)
        losses[rank] = loss_sum(model, x_test.chunk(count)[rank], y_test.chunk(count)[rank])
        barrier.wait()
        if rank == 0:
            announce(losses.sum().item() / len(y_test))


if __name__ == "__main__":
    torch.set_num_threads(1)
    given, cores, context = Workload.given(), len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")
    size = sum(parameter.numel() for parameter in given.build().parameters())
    shared = torch.zeros(cores, size).share_memory_(), torch.zeros(cores).share_memory_(), context.Barrier(cores)
    processes = [context.Process(target=work, args=(rank, given, *shared)) for rank in range(cores)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
