"""Runs a workload through a simulated cluster."""

import functools
import gc
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pool_tuner.layout import Layout
from pool_tuner.profiling.profile import Profile
from pool_tuner.report.results import Outcome, Run
from pool_tuner.simulation.block_hashes import KeyMaker
from pool_tuner.simulation.clock import Clock
from pool_tuner.simulation.request_flow import REFUSED, SimContext, SimRequest
from pool_tuner.simulation.worker import Contention, Worker
from pool_tuner.workloads.workload import Session, Workload
from proxy.limits import IN_FLIGHT
from proxy.routing import cost_model
from proxy.routing.rebalancer import LoadSample, RebalancePolicy, Rebalancer
from proxy.routing.router import Router
from serving_core.directory.mirror import Mirror
from serving_core.kv.block_hash import BlockHash
from serving_core.rpc import baton_pb2 as pb
from serving_core.scheduling.work import backlog_s
from serving_core.slo import SLO


@dataclass(frozen=True)
class Simulated:
    run: Run
    busy: dict[str, float]  # the share of each pool's time that went to steps, while requests were coming
    preemptions: int
    full_s: float  # the mean wait, after the first token, for room on a decode worker
    pools: list[tuple[float, int, int]]  # from each time on, the prefill and decode workers


class Simulation:
    def __init__(
        self,
        profile: Profile,
        layout: Layout,
        targets: SLO,
        policy: RebalancePolicy | None = None,
        *,
        max_in_flight: int = IN_FLIGHT,
        leaps: bool = True,
    ) -> None:
        """It runs once. Without `leaps` every step is planned and committed, which is slower but the same."""
        self._profile, self._layout, self._max_in_flight, self._leaps = profile, layout, max_in_flight, leaps
        self._clock, self._mirror, self._keys = Clock(), Mirror(), KeyMaker(profile.sizes.block_size)
        self._router = Router(always_split=layout.split == "always", targets=targets)
        self._rebalancer = Rebalancer(policy, targets.tpot_s) if policy and policy.moves else None
        crowd = Contention(len(layout.roles))
        self.workers = {
            f"w{index}": Worker(
                f"w{index}",
                role,
                layout.scheduler_config(role, profile),
                layout.worker_profile(role, profile),
                self._clock,
                crowd,
            )
            for index, role in enumerate(layout.roles)
        }
        for name, worker in self.workers.items():
            self._mirror.apply(pb.Report(worker=pb.WorkerInfo(id=name), sequence=1), 0)
            self._router.observe(self._seen(worker))
        self._pools = [(0.0, layout.prefill, layout.decode)]
        self._outcomes: list[Outcome] = []
        self._lobby: deque[Session] = deque()
        self._visiting = self._in_flight = 0

    def run(self, workload: Workload, watch: Callable[[Outcome], object] = lambda outcome: None) -> Simulated:
        """`watch` sees each outcome as it comes, and may end the run by raising."""
        profile, clock, requests = self._profile, self._clock, workload.requests
        held = self._held if workload.shares_prefixes else None
        self._site = SimContext(
            clock,
            self._router,
            self.workers,
            self._layout.worker_profile("prefill", profile).overheads,
            profile.sizes.block_size,
            held,
        )
        for worker in self.workers.values():  # in a leap no block is published, and a shared prefix's are waited for
            worker.leaps, worker.leaps_prompts = self._leaps and worker.profile.pp == 1, not held
        self._workload, self._watch = workload, watch
        clock.at(0, self._arrive, 0)
        if self._rebalancer:
            clock.at(0, self._rebalance, self._rebalancer)
        thresholds = gc.get_threshold()
        gc.set_threshold(200_000)  # or collecting would be a third of the time
        try:
            while len(self._outcomes) < requests:
                clock.advance()
        finally:
            gc.set_threshold(*thresholds)
        preemptions = sum(worker.scheduler.preemptions for worker in self.workers.values())
        run = Run(self._outcomes, self._site.gaps_s, self._site.gap_counts)
        until_s, busy = self._busy_while_fed
        return Simulated(
            run,
            busy if until_s > clock.now / 2 else self._busy(),
            preemptions,
            self._site.full_s / requests,
            self._pools,
        )

    def _arrive(self, index: int) -> None:
        sessions = self._workload.sessions
        if index + 1 < len(sessions):
            self._clock.at(sessions[index + 1].at_s, self._arrive, index + 1)
        else:
            self._busy_while_fed = self._clock.now, self._busy()
        self._lobby.append(sessions[index])
        self._let_in()

    def _let_in(self) -> None:
        if self._lobby and self._visiting != self._workload.concurrency:
            self._visiting += 1
            self._clock.after(0, self._send, self._lobby.popleft(), 0)

    def _send(self, session: Session, turn: int) -> None:
        call, on_end = session.turns[turn], functools.partial(self._ended, session, turn)
        self._in_flight += 1
        if self._in_flight > self._max_in_flight:
            on_end(Outcome(self._clock.now, 0.0, REFUSED))
        else:
            SimRequest(self._site, call, self._keys.of(call), on_end)

    def _ended(self, session: Session, turn: int, outcome: Outcome) -> None:
        self._in_flight -= 1
        self._outcomes.append(outcome)
        self._watch(outcome)
        if turn + 1 < len(session.turns):
            self._clock.after(self._workload.think_s, self._send, session, turn + 1)
        else:
            self._visiting -= 1
            self._let_in()

    def _held(self, keys: Sequence[BlockHash]) -> dict[str, int]:
        for name, worker in self.workers.items():
            if worker.scheduler.pool.has_changes:
                self._mirror.index(self._mirror.workers[name], *worker.scheduler.pool.take_changes())
        return self._mirror.prefix_lengths(keys)

    def _seen(self, worker: Worker) -> cost_model.WorkerCosts:
        sizes, limits = worker.profile.sizes, worker.scheduler.config
        return cost_model.WorkerCosts(
            worker.name,
            worker.role,
            room=sizes.max_request_tokens,
            slots=sizes.blocks * sizes.block_size,
            max_num_seqs=limits.max_num_seqs,
            batch_tokens=limits.batch_tokens,
            mixed_tokens=limits.mixed_tokens,
            step=worker.step_time,
            transfer_s=self._profile.overheads.transfer_s,
        )

    def _rebalance(self, rebalancer: Rebalancer) -> None:
        readings = []
        for worker in self.workers.values():
            worker.catch_up()
            scheduler, seen = worker.scheduler, self._seen(worker)
            backlog = sum(backlog_s(request, seen.step, scheduler.config) for request in worker.listeners)
            requests = len(scheduler.running) + len(scheduler.waiting) + len(scheduler.receiving)
            readings.append(LoadSample(seen, worker.done, backlog, requests))
        if moves := rebalancer.observe(readings, self._clock.now):
            for name, role in moves:
                self.workers[name].role = role  # the two roles have the same limits
                self._router.observe(self._seen(self.workers[name]))
            roles = Counter(worker.role for worker in self.workers.values())
            self._pools.append((self._clock.now, roles["prefill"], roles["decode"]))
        self._clock.after(rebalancer.policy.tick_s, self._rebalance, rebalancer)

    def _busy(self) -> dict[str, float]:
        end_s = self._clock.now
        for worker in self.workers.values():
            worker.catch_up()
        present_s = {"prefill": 0.0, "decode": 0.0, "unified": self._layout.unified * end_s}
        for (start_s, prefill, decode), (until_s, _, _) in zip(
            self._pools, [*self._pools[1:], (end_s, 0, 0)], strict=True
        ):
            present_s["prefill"] += prefill * (until_s - start_s)
            present_s["decode"] += decode * (until_s - start_s)
        return {
            role: min(1.0, sum(worker.busy_s[role] for worker in self.workers.values()) / seconds)
            for role, seconds in present_s.items()
            if seconds
        }
