"""pfl at its fastest: a process of one thread per core, tensors in memory, and no evaluation on clients."""

import os

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.central_evaluation import CentralEvaluationCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from workload import BATCH, RATE, TEST_BATCH, Workload, announce


class Model(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def loss(self, x, y):
        return torch.nn.functional.cross_entropy((self.inner if self.inner.training else self.inner.train())(x), y)

    @torch.no_grad()
    def metrics(self, x, y):
        return {
            "loss": Weighted(torch.nn.functional.cross_entropy(self.inner.eval()(x), y, reduction="sum").item(), len(y))
        }


class Evaluation(CentralEvaluationCallback):
    def after_central_iteration(self, *arguments, **_):
        stop, metrics = super().after_central_iteration(*arguments, central_iteration=1)  # It would skip round 0.
        if os.environ["PFL_WORKER_RANK"] == "0":
            announce(next(value.overall_value for name, value in metrics if "loss" in str(name).lower()))
        return stop, Metrics()


torch.set_num_threads(1)
job = Workload.given()
(x, y), model = job.arrays("train"), Model(job.build())


def client_data(client: int) -> Dataset:
    order = torch.randperm(job.each) + client * job.each
    return Dataset([x.permute(0, 2, 3, 1).index_select(0, order).permute(0, 3, 1, 2), y[order]])


clients = FederatedDataset(client_data, get_user_sampler("minimize_reuse", list(range(job.clients))))
FederatedAveraging().run(
    NNAlgorithmParams(
        central_num_iterations=job.rounds,
        evaluation_frequency=10**9,
        train_cohort_size=job.per_round,
        val_cohort_size=0,
    ),
    SimulatedBackend(clients, clients, postprocessors=[WeightByDatapoints()]),
    PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), 1.0)),
    NNTrainHyperParams(local_num_epochs=1, local_learning_rate=RATE, local_batch_size=BATCH),
    NNEvalHyperParams(local_batch_size=TEST_BATCH),
    callbacks=[
        Evaluation(Dataset(list(job.arrays("test"))), NNEvalHyperParams(local_batch_size=TEST_BATCH), frequency=1)
    ],
    send_metrics_to_platform=False,
)
