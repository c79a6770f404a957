from tests.examples.training import job


def switching_a_job():
    return job(steps=1500)
