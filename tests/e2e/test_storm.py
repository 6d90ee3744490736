"""Short storms of random faults. tests/chaos/run.sh has the long ones."""

from chaos.counting import count_through
from harness.storm import Mishap, plan
from harness.storm_worker import MOMENTUM


def test_a_job_counts_on_through_random_faults(processes, network):
    bursts = plan(seed=1, signals=20, partitions=1)
    tally = count_through(processes, network, bursts, named=True, momentum=0).tally
    assert tally["checkpoints exported"] > 0
    assert tally["recoveries checked"] > 0


def test_default_checkpoints_carry_momentum_through_every_mishap(processes, network):
    bursts = plan(seed=1, signals=1, partitions=0, mishaps=list(Mishap))
    tally = count_through(processes, network, bursts, named=False, momentum=MOMENTUM).tally
    assert all(tally[mishap.value] == 1 for mishap in Mishap), tally
    assert tally["starts with an unreadable file"] > 0
    assert tally["rollbacks repeated after a failed read"] > 0
    assert tally["recoveries checked"] >= 3
