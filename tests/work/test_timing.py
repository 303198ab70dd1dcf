from collections import Counter

from distmono.work import timing


def test_work_takes_turns_and_a_hopeless_piece_drops_out():
    now, calls = [0.0], Counter()

    def work(name, seconds):
        now[0] += seconds if calls[name] else 100  # as if it compiled first
        calls[name] += 1
        return name

    prices = {"first": 1, "near": 2, "far": 50}
    works = {name: lambda name=name: work(name, prices[name]) for name in prices}
    timings = timing.take_turns(works, turns=5, seconds=1000, hopeless=3, clock=lambda: now[0])
    assert timings == {name: (seconds, name) for name, seconds in prices.items()}
    assert calls == {"first": 6, "near": 6, "far": 2}
