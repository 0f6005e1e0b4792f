"""What a reader must know before comparing rows: which methods saw these images, and which were tuned."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from fire_train.errors import some
from fire_train.evaluation.cases import Case
from fire_train.images.hashes import among
from fire_train.methods import Method, Plan

Seen = dict[str, list[str]]


def seen_by(method: Method, cases: Sequence[Case]) -> Seen:
    """The images among these that its bundles were `trained` or `tuned` on."""
    uses = {"trained": method.members, "tuned": method.holders if method.members or method.kind.searched else []}

    def names(use: str) -> list[str]:
        found = [among(getattr(prior.provenance, f"{use}_on"), (case.sketch for case in cases)) for prior in uses[use]]
        return [case.name for case, *hits in zip(cases, *found, strict=True) if any(hits)]

    return {use: found for use in uses if (found := names(use))}


def seen_notes(seen: dict[str, Seen]) -> list[str]:
    return [
        f"* {method} was {use} on {len(names)} of these images ({some(names)})."
        for method, uses in seen.items()
        for use, names in uses.items()
    ]


def tuning_notes(methods: Sequence[Method], plans: Sequence[Plan], title: Callable[[str], str]) -> list[str]:
    """Nothing if no method was tuned. A method whose problems differ in this is named with them."""
    notes = defaultdict(list)
    for method in methods:
        if method.holders and (method.kind.learned or method.kind.searched):
            where: dict[str, dict[str, None]] = defaultdict(dict)
            own = [plan for plan in plans if plan.label == method.label]
            for plan in own:
                level = f" at noise {plan.cell.noise:g}" * bool(plan.cell.problem.noise[1:])
                gray = " in gray" * (plan.gray and not all(other.gray for other in own))
                where[plan.tuning][plan.cell.name + level + gray] = None
            for tuning, problems in where.items():
                notes[tuning].append(title(method.label) + f" on {' and '.join(problems)}" * (len(where) > 1))
    return [f"{tuning}: {', '.join(labels)}." for tuning, labels in notes.items() if set(notes) != {"Not tuned"}]
