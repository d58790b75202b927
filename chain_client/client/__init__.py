"""An async client for scripts. It runs the commands' own checks, but prints nothing and never asks."""

from chain_client.client.access import AccessMethods
from chain_client.client.pools import PoolMethods
from chain_client.client.runs import RunMethods


class Client(RunMethods, AccessMethods, PoolMethods):
    """Use it in `async with`. Amounts are in whole tokens, both ways. Calls may run concurrently.

    A call that sends returns once confirmed. Every `UserError` but `OutcomeUnknown` means that nothing was
    done, unless `delegate` says how far it got. The wallet is found as the commands find it, when first
    needed.
    """
