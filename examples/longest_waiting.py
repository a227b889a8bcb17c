import numpy as np

from umbel.strategies import Selector


class LongestWaiting(Selector):
    """Give each job the devices that have waited longest for it, with a bias towards fast ones."""

    def __init__(self, speed_weight: float = 0.5):
        self.speed_weight = speed_weight

    def choose(self, snapshot, job, free):
        waited = job.rounds + 1 - job.last_round[free]
        samples_per_s = job.samples[free] / snapshot.solo(job).end_s[free]
        score = waited * samples_per_s**self.speed_weight
        return free[np.argsort(-score)[: job.budget]]
