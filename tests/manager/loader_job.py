"""A trainer with loader workers, which does what each line of its input says."""

import multiprocessing
import os
import signal
import sys
import threading
import time

import dcheckpoint as dc

STUCK_FROM = 1000


class WorkerIds:
    def __len__(self):
        return 2 * STUCK_FROM

    def __getitem__(self, index):
        if index >= STUCK_FROM:
            time.sleep(600)
        return os.getpid()


def init_beside_a_thread(worker_id):
    """A thread that is older than `worker_init`, as NumPy's are in a spawned worker, may be the one to get a signal."""
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
    dc.worker_init(worker_id)


def main(method):
    from torch.utils.data import DataLoader

    def start(order, init=dc.worker_init, **options):
        options |= {"num_workers": 1, "worker_init_fn": init, "multiprocessing_context": method}
        return DataLoader(WorkerIds(), batch_size=None, sampler=order, **options)

    def answer(*words):
        print(*words, flush=True)

    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    lasting = start(range(8), persistent_workers=True)
    stuck = iter(start([*range(8), STUCK_FROM], init_beside_a_thread))
    answer(*set(lasting), next(stuck))
    for line in sys.stdin:
        if line == "read\n":
            answer(*set(lasting), *{next(stuck) for _ in range(7)})
        elif line == "terminate\n":
            for worker in multiprocessing.active_children():
                worker.terminate()
                worker.join()
            answer(len(multiprocessing.active_children()))
            os._exit(0)
    return stuck


if __name__ == "__main__":
    alive_at_exit = main(sys.argv[1])
