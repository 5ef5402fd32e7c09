"""`fedpac.train`."""

from concurrent.futures import Executor
from os import PathLike
from typing import Unpack

from fedpac import checks, defaults
from fedpac.api.inputs import Sources
from fedpac.api.job import Job, start_job
from fedpac.api.recipe import PlanSource, Wishes, check_recipe
from fedpac.auditing.distortion import measure_distortion
from fedpac.auditing.duration import Workload
from fedpac.auditing.study import paper_measures, usual_server
from fedpac.auditing.trajectory import Trajectory, follow_attack
from fedpac.data.loading import ReadingOptions, Source
from fedpac.data.split import Records
from fedpac.engine.placement import Placement
from fedpac.errors import TooLargeError
from fedpac.models.choice import Model, Weights
from fedpac.models.factors import Parameters
from fedpac.protections.spec import Spec
from fedpac.randomness import TrialStreams
from fedpac.results import assumptions
from fedpac.results.integrity import require_unedited
from fedpac.results.kinds import TrainingRun
from fedpac.results.model_file import TrainedModel
from fedpac.sections.paper import Paper
from fedpac.training.encrypted import cipher_mean
from fedpac.training.evaluation import constant_mistakes, error_rates, mistakes
from fedpac.training.federation import checked_rounds, draw_clients
from fedpac.training.setting import Setting

_TUNING_RUNS = 40  # About.


def _paper(job: Job, setting: Setting) -> Paper:
    """Measured on a replay of the same run. A model too large to attack can still be trained."""
    bench, seed = job.bench, job.seed("train")
    bench.engine.progress.stage("Measuring the paper's quantities")
    trajectory: Trajectory | None = None
    try:
        job.require_attack_memory()
        trajectory = follow_attack(bench, setting, usual_server(bench, setting, seed), seed, range(1))
    except TooLargeError:
        bench.engine.progress.notice("The paper's leakage is left out, as its attack would not fit in memory.")
    return paper_measures(
        bench, setting, measure_distortion(bench, setting, job.recipe.inputs.test, seed, range(1)), trajectory
    )


def train(
    data: Source,
    *,
    samples: int | None = None,
    protection: Spec | None = None,
    plan: PlanSource | None = None,
    delta: float | None = None,
    metric: str | None = None,
    model: Model | None = None,
    weights: Weights | None = None,
    clients: int | None = None,
    rounds: int | None = None,
    local_steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    keys: str | PathLike[str] | None = None,
    auxiliary: Source | None = None,
    skew: float | None = None,
    seed: int = defaults.SEED,
    device: str = defaults.DEVICE,
    workers: int | None = None,
    cluster: str | None = None,
    executor: Executor | None = None,
    out: str | PathLike[str] | None = None,
    quiet: bool = False,
    **reading: Unpack[ReadingOptions],
) -> TrainingRun:
    """Simulate the federation once. Give `samples` and `protection`, or a `plan`, as for `audit`.

    `encrypt` runs the real cipher, with fresh keys or with those in the folder `keys`.
    """
    wishes = Wishes(
        samples, protection, model, clients, rounds, local_steps, batch_size, learning_rate, metric, delta, weights
    )
    recipe = check_recipe(Sources(data, reading, auxiliary, skew), wishes, seed, plan)
    if recipe.plan:
        require_unedited(recipe.plan, "The plan")
    mean = cipher_mean(recipe.setting, None if keys is None else checks.path("keys", keys))
    pool, test = recipe.inputs.data.pool, recipe.inputs.test

    def error(weights: Parameters, records: Records) -> float:
        wrong = mistakes(recipe.setting.client.network, weights, records)
        return float(error_rates(wrong, records.labels, recipe.metric)[0])

    with start_job(recipe, device, Placement(workers, cluster, executor), out, quiet) as job:
        job.announce(Workload(_TUNING_RUNS if recipe.tune_rate else 1, {}, has_reference=False))
        setting, engine = job.tuned_setting(), job.bench.engine
        engine.progress.stage("Training")
        engine.progress.expect(setting.rounds)
        streams = TrialStreams(job.seed("train"), [0], engine.device)
        curve = []
        for step in checked_rounds(setting, pool, draw_clients(setting, pool, streams), streams, mean):
            curve.append(error(step.after, recipe.inputs.data.auxiliary))
            engine.progress.advance(1)
        result = job.result(
            TrainingRun,
            setting,
            samples_per_client=setting.client.samples,
            metric=recipe.metric,
            test_error=error(step.after, test),
            constant_error=float(error_rates(constant_mistakes(pool, test), test.labels, recipe.metric)),
            auxiliary_errors=tuple(curve),
            paper=_paper(job, setting),
            assumptions=assumptions.for_training(setting, setting.privacy(recipe.delta)),
        )
        result._model = TrainedModel(setting.client.network, step.after, result.encoding).to_bytes()
        return job.deliver(result)
