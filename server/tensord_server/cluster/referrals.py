"""Arranges the servers that pull one copy as a binary tree, in the order in which they ask.

Two of them pull from the version's holders, and each of the others from an earlier one. So the
holders send each byte twice at most, however many servers want it.
"""

import threading

from tensord.v1.cluster_service_pb2 import Referral

FAN_OUT = 2
_MAX_COPIES = 1024


class Referrals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pullers: dict[str, list[str]] = {}  # By copy, the oldest first.

    def refer(self, copy: str, puller: str) -> Referral:
        with self._lock:
            pullers = self._pullers.setdefault(copy, [])
            if len(self._pullers) > _MAX_COPIES:
                del self._pullers[next(iter(self._pullers))]
            if puller not in pullers:
                pullers.append(puller)
            referral = Referral(position=(position := pullers.index(puller)))
            while (position := position // FAN_OUT - 1) >= 0:
                referral.parents.append(pullers[position])
        return referral
