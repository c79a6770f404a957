import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import dcheckpoint as dc
from dcheckpoint.manager.preemption import SignalHandlers, parse_signals
from tests.manager.runs import eventually
from tests.support.ranks import run_ranks

TERM, USR1, INT = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT


@pytest.fixture
def heard():
    """Who heard a signal, in order. The program's own handler of SIGTERM is in place."""
    calls = []
    earlier = {number: signal.getsignal(number) for number in (TERM, USR1, INT)}
    signal.signal(TERM, lambda *_: calls.append("own"))
    yield calls
    for number, handler in earlier.items():
        signal.signal(number, handler)


@pytest.fixture
def listen(heard):
    made = []

    def make(name, signals=(TERM,)):
        made.append(SignalHandlers(lambda: heard.append(name), signals))
        return made[-1]

    yield make
    for handlers in made:
        handlers.close()


def hearers(heard, number=TERM):
    heard.clear()
    signal.raise_signal(number)
    return sorted(heard)


class Framework:
    def __init__(self, heard, chains=True):
        self.heard, self.chains = heard, chains

    def install(self):
        self.earlier = signal.signal(TERM, self.handle)

    def handle(self, number, frame):
        self.heard.append("framework")
        if self.chains and callable(self.earlier):
            self.earlier(number, frame)


def on_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_signals_have_many_spellings():
    for spelling in ("SIGTERM", "TERM", "sigterm", " term", 15, "15", TERM):
        assert parse_signals(spelling) == parse_signals([spelling]) == (TERM,)
    assert parse_signals(iter(["usr1", TERM, "SIGUSR1"])) == (USR1, TERM)
    assert parse_signals(()) == ()


@pytest.mark.parametrize("wrong", ["SIGTREM", "", "_IGN", 0, -15, 999, True, None, 15.0, b"\x0f", [["TERM"]]])
def test_what_is_no_signal_is_refused(wrong):
    with pytest.raises(dc.CheckpointError, match=r"signals has .* not a signal"):
        parse_signals(wrong)


@pytest.mark.parametrize("wrong", ["KILL", 9, signal.SIGSTOP, "segv"])
def test_a_signal_that_cannot_be_caught_is_refused(wrong):
    with pytest.raises(dc.CheckpointError, match=r"signals has SIG.* cannot catch"):
        parse_signals(["TERM", wrong])


def test_signals_are_taken_from_install_on_the_main_thread_until_close(heard, listen):
    before = signal.getsignal(TERM), signal.getsignal(USR1)
    handlers = listen("manager", (TERM, USR1))
    on_a_thread(handlers.install)
    assert hearers(heard) == ["own"]
    handlers.install()
    assert hearers(heard) == ["manager", "own"]
    assert hearers(heard, USR1) == ["manager"]
    handlers.close()
    handlers.install()
    assert (signal.getsignal(TERM), signal.getsignal(USR1)) == before


@pytest.mark.parametrize("chains", [True, False])
@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_everyone_hears_once_whatever_the_order_of_closing(heard, listen, chains, order):
    managers = {name: listen(name) for name in "abc"}
    framework = Framework(heard, chains)
    others = ["framework", "own"] if chains else ["framework"]
    managers["a"].install()
    managers["b"].install()
    framework.install()
    for name in order:
        for handlers in [*managers.values()] * 2:
            handlers.install()
        assert hearers(heard) == [*managers, *others]
        managers.pop(name).close()
    assert signal.getsignal(TERM) == framework.handle
    assert hearers(heard) == others
    signal.signal(TERM, framework.earlier)
    assert hearers(heard) == ["own"]


def test_a_framework_that_installs_itself_again_makes_no_loop(heard, listen):
    handlers, framework = listen("manager"), Framework(heard)
    for _ in range(3):
        framework.install()
        handlers.install()
    assert hearers(heard) == ["framework", "manager"]


def test_a_handler_that_raises_does_not_deafen_the_manager(heard, listen):
    signal.signal(TERM, lambda *_: 1 / 0)
    listen("manager").install()
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            signal.raise_signal(TERM)
    assert heard == ["manager", "manager"]


def test_ctrl_c_interrupts_only_when_no_manager_listens_for_it(heard, listen):
    signal.signal(INT, signal.default_int_handler)
    handlers = listen("manager", (INT,))
    handlers.install()
    try:
        assert hearers(heard, INT) == ["manager"]
    except KeyboardInterrupt:
        pytest.fail("the default handler was called")
    on_a_thread(handlers.close)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(INT)


def test_the_default_action_is_back_in_a_forked_child_and_after_a_close_on_a_thread():
    def ending(child, number=None):
        if (process := os.fork()) == 0:
            child()
            os._exit(0)
        if number:
            os.kill(process, number)
        return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])

    def close_on_a_thread():
        handlers = SignalHandlers(lambda: None, [TERM])
        handlers.install()
        on_a_thread(handlers.close)
        signal.raise_signal(TERM)

    def job(rank):
        calls = []
        SignalHandlers(lambda: calls.append(1), [TERM, USR1]).install()
        endings = [ending(lambda: time.sleep(10), number) for number in (TERM, USR1) * 3]
        endings.append(ending(close_on_a_thread))
        signal.raise_signal(TERM)
        return endings, calls

    assert run_ranks(1, job) == [([-TERM, -USR1] * 3 + [-TERM], [1])]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(
    ("method", "ending"),
    [("fork", "exit"), ("fork", "kill"), ("spawn", "terminate"), ("forkserver", "kill")],
)
def test_loader_workers_outlive_signals_but_not_their_trainer(method, ending):
    """One worker is persistent and idle. The other is stuck in its dataset by the end."""
    command = [sys.executable, Path(__file__).with_name("loader_job.py"), method]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    family = []
    with subprocess.Popen(command, start_new_session=True, **pipes) as trainer:
        try:
            workers = trainer.stdout.readline().split()
            family = psutil.Process(trainer.pid).children(recursive=True)
            assert len(set(workers) & {str(process.pid) for process in family}) == 2
            needed = [process for process in family if "resource_tracker" not in process.cmdline()[-1]]
            for number in (TERM, USR1, signal.SIGUSR2):
                os.killpg(trainer.pid, number)
                for process in needed:
                    process.send_signal(number)
            print("read", file=trainer.stdin)
            assert trainer.stdout.readline().split() == workers
            assert all(map(is_alive, needed))
            if ending == "kill":
                trainer.kill()
            elif ending == "terminate":
                print(ending, file=trainer.stdin)
                assert trainer.stdout.readline() == "0\n"
            trainer.stdin.close()
            assert trainer.wait(60) == (-signal.SIGKILL if ending == "kill" else 0)
            eventually(lambda: not any(map(is_alive, family)))
        finally:
            trainer.kill()
            for process in filter(is_alive, family):
                process.kill()
