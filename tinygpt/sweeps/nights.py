"""Which night a scheduled run belongs to, and that night's seeds."""

from collections.abc import Collection
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim

from tinygpt.system.errors import InputError

SEEDS_PER_NIGHT = 100_000
FIRST_NIGHT = date(2020, 1, 1)


def night_of(scheduled: datetime, timezone: str, cron: str | None = None) -> date:
    """The date on the schedule's clock. A time that the clocks skipped runs later, perhaps past midnight."""
    zone, instant = ZoneInfo(timezone), datetime.fromtimestamp(scheduled.timestamp(), UTC)
    local = instant.astimezone(zone).replace(tzinfo=None)
    offset_before = (instant - timedelta(hours=3)).astimezone(zone).utcoffset() or timedelta()
    unchanged = instant.replace(tzinfo=None) + offset_before
    was_skipped = unchanged.replace(tzinfo=zone).astimezone(UTC).astimezone(zone).replace(tzinfo=None) != unchanged
    if cron and was_skipped and next(CronSim(cron, unchanged - timedelta(seconds=1))) == unchanged:
        return unchanged.date()
    return local.date()


def parse_night(text: object) -> date:
    try:
        return date.fromisoformat(str(text).strip())
    except ValueError:
        raise InputError(f"night is {text!r}, but should be a date such as 2031-05-17") from None


def seeds_for(night: date, seeds: Collection[int]) -> list[int]:
    """A sweep file's seeds, moved into the block of seeds that belongs to this night alone."""
    if night < FIRST_NIGHT:
        raise InputError(f"nights start at {FIRST_NIGHT}, so there is no night {night}")
    if max(seeds, default=0) >= SEEDS_PER_NIGHT:
        raise InputError(f"a nightly sweep's seeds must be below {SEEDS_PER_NIGHT:,}, but one is {max(seeds)}")
    return [seed + SEEDS_PER_NIGHT * (night - FIRST_NIGHT).days for seed in seeds]
