"""Orders nodes into the fewest alternating runs of supported and fallback nodes."""

from collections.abc import Container, Mapping

from torch import fx

from fusionbackend.splitter.checkpoints import Checkpoint
from fusionbackend.splitter.facts import Memory, NodeFacts


def partition(facts: Mapping[fx.Node, NodeFacts], apart: Container[Checkpoint]) -> list[list[fx.Node]]:
    """Running each node as early as it can is optimal once the kind of the first run is chosen.

    A checkpoint's nodes stay together, and those of one that is `apart` share no run with any others.
    """
    return min((_earliest_runs(facts, apart, fallback_first) for fallback_first in (False, True)), key=len)


def _earliest_runs(
    facts: Mapping[fx.Node, NodeFacts], apart: Container[Checkpoint], fallback_first: bool
) -> list[list[fx.Node]]:
    run_of: dict[fx.Node, int] = {}
    last_read: dict[Memory | None, int] = {}
    last_write: dict[Memory | None, int] = {}
    last_effect = last_barrier = checkpoint_start = latest = 0
    inside: Checkpoint | None = None
    runs: dict[int, list[fx.Node]] = {}

    def places(memories: set[Memory]) -> set[Memory | None]:
        # Any two inputs may turn out to share memory.
        return {None if memory.is_input else memory for memory in memories}

    for node, fact in facts.items():
        if node.meta.get("checkpoint") != inside:
            if inside in apart or node.meta.get("checkpoint") in apart:
                latest = last_barrier = latest + 1
            inside, checkpoint_start = node.meta.get("checkpoint"), latest
        if fact.item_of:
            run = run_of[fact.item_of]
        else:
            reads, writes = places(fact.reads), places(fact.reads if fact.may_write else fact.writes)
            run = max(
                latest if fact.is_barrier else last_barrier,
                last_effect if fact.has_effect else 0,
                checkpoint_start if inside else 0,
                *(run_of.get(argument, 0) for argument in (*node.all_input_nodes, *fact.finders)),
                *(last_write.get(memory, 0) for memory in reads),
                *(last_read.get(memory, 0) for memory in writes),
            )
            run += run % 2 != ((fact.fallback is not None) != fallback_first)
            last_read.update((memory, max(run, last_read.get(memory, 0))) for memory in reads)
            last_write.update((memory, run) for memory in writes)
            last_effect = run if fact.has_effect else last_effect
            last_barrier = run if fact.is_barrier else last_barrier
            latest = max(latest, run)
        run_of[node] = run
        runs.setdefault(run, []).append(node)
    return [runs[run] for run in sorted(runs)]
