import pytest

from chain_client.protocol.audit import ROUNDS, PeerScores, Scores, Verdict, margin


def findings(*rounds):
    peer = PeerScores()
    return [peer.add(Scores(*scores)) for scores in rounds]


@pytest.mark.parametrize(
    ("peer", "own", "verdict"),
    [
        (0.55, 0.6, Verdict.PASSED),
        (0.02, 0.6, Verdict.SUSPECT),
        (-0.6, 0.6, Verdict.SUSPECT),  # a copy of ours
        (0.2, 0.6, Verdict.SUSPECT),
        (0.2, 0.25, Verdict.PASSED),  # early in training
        (0.05, 0.25, Verdict.SUSPECT),
        (0.3, 0.9, Verdict.PASSED),  # our momentum is new, and so our score high
        (0.0, 0.0, Verdict.INCONCLUSIVE),  # every batch holds the same text
        (-0.05, 0.05, Verdict.INCONCLUSIVE),
    ],
)
def test_a_peer_is_judged_beside_our_own_work(peer, own, verdict):
    *early, last = findings(*[(peer, own)] * ROUNDS)
    assert early == [None] * (ROUNDS - 1)
    assert (last.verdict, last.scores) == (verdict, pytest.approx((peer, own)))


def test_one_bad_round_is_forgiven_and_a_good_past_hides_nothing():
    found = findings((-0.5, 0.5), *[(0.5, 0.5)] * (ROUNDS - 1), *[(0.0, 0.5)] * ROUNDS)
    assert [finding.verdict for finding in found if finding] == [Verdict.PASSED, Verdict.SUSPECT]


def test_a_margin_without_votes_is_zero():
    assert (margin(3, 1), margin(0, 5), margin(0, 0)) == (0.5, -1, 0)
