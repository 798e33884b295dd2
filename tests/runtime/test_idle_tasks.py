import threading

from panoweave.runtime.executor import start_executor


def test_idle_tasks_wait_for_a_free_core_and_survive_errors():
    release_event, done_event, results = threading.Event(), threading.Event(), []

    def record_inverse(value):
        results.append((1 / value, release_event.is_set()))
        done_event.set()

    with start_executor(2) as executor:
        executor.submit_task(release_event.wait)
        with executor.run_when_idle(record_inverse, [0, 4]):
            done_event.wait(0.05)
            release_event.set()
            assert done_event.wait(60)
    assert results == [(0.25, True)]


def test_idle_tasks_use_the_core_of_a_waiting_caller():
    done_event = threading.Event()

    def wait_for_idle_task():
        with executor.run_when_idle(threading.Event.set, [done_event]):
            return done_event.wait(60)

    with start_executor(2) as executor:
        assert executor.map_tasks(wait_for_idle_task, [()]) == [True]
