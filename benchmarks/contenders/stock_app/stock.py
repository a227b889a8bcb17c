"""Flower as its PyTorch quickstart teaches: a node per client, a new model and DataLoader per task, and FedAvg.

The quickstart decodes and transforms each image as it is loaded. Here the tensors are ready, which favours this app.
"""

import json

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch.utils.data import DataLoader, TensorDataset
from workload import BATCH, RATE, Workload, announce, loss_sum

client = ClientApp()
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    job = Workload(**json.loads(context.run_config["workload"]))
    model, first = job.build(), int(context.node_config["partition-id"]) * job.each
    torch.seed()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    own = TensorDataset(*(tensor[first : first + job.each] for tensor in job.arrays("train")))
    optimiser, total = torch.optim.SGD(model.parameters(), RATE), 0.0
    for x, y in DataLoader(own, BATCH, shuffle=True):
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimiser.step()
        total += loss.item()
    metrics = MetricRecord({"train_loss": total, "num-examples": len(own)})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    job = Workload(**json.loads(context.run_config["workload"]))

    def evaluate(round_: int, arrays: ArrayRecord) -> None:
        model, (x, y) = job.build(), job.arrays("test")
        model.load_state_dict(arrays.to_torch_state_dict())
        if round_:
            announce(loss_sum(model, x, y) / len(y))

    strategy = FedAvg(job.per_round / job.clients, 0.0, job.per_round, min_available_nodes=job.clients)
    strategy.start(grid, ArrayRecord(job.build().state_dict()), job.rounds, evaluate_fn=evaluate)
