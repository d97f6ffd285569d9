"""Where a job's time went. As with budgets, each claim carries the totals before it."""

from typing import Any

from trainer.job.records import Claim

KINDS = ("training", "starting", "redoing")


def add_up(claim: Claim, logbook: dict[str, Any], step: int) -> dict[str, float]:
    """The totals after an attempt that reached `step`. `furthest` is the step up to which work is redone."""
    totals = {kind: round(claim.account.get(kind, 0) + logbook.get(kind, 0), 2) for kind in KINDS}
    return totals | {"furthest": max(claim.account.get("furthest", 0), step)}


def statement(totals: dict[str, float], seconds: float, price_per_hour: float | None) -> dict[str, Any]:
    """`other` is validation, samples, export, hangs, and the time after a killed attempt's last heartbeat."""
    parts = {kind: totals.get(kind, 0.0) for kind in KINDS}
    parts |= {"other": max(seconds - sum(parts.values()), 0), "total": seconds}
    account: dict[str, Any] = {f"{kind}_seconds": round(value, 2) for kind, value in parts.items()}
    if price_per_hour is not None:
        account["price_per_hour"] = price_per_hour
        account |= {f"{kind}_dollars": round(value * price_per_hour / 3600, 4) for kind, value in parts.items()}
    return account
