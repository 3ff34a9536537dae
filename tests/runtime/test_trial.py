from testbed.runtime.trial import TrainingJob, Trial
from testbed.schema.workload import Training
from testbed.workloads.load import choose_model
from tests.validity.support import emulated


def test_each_job_reaches_its_ranks_as_its_own_kind(tmp_path):
    trial = emulated().trial
    model = choose_model("mlp", base=tmp_path, device="cpu", batch=None)
    training = Training(model=model, parameters=(), has_unused=False, gpus=0, memory_bytes=1)
    jobs = (*trial.jobs, TrainingJob(**dict(trial.jobs[0]), training=training, seed=7))
    sent = Trial(**{**dict(trial), "jobs": jobs})
    arrived = Trial.model_validate_json(sent.model_dump_json())
    assert arrived.jobs == jobs
    assert [(job.main, job.step_s > 0) for job in arrived.jobs] == [("rank", False), ("trainer", True)]
