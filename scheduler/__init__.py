"""Pure scheduling decisions: no clock, no files, no network. docs/scheduling.md is the manual.

plan(snapshot, now, explain=None) -> Plan          what to start, what to preempt, why the rest wait
Planner().plan(snapshot, now, explain=None)        the same plan, faster when called again and again
check_fit(request, nodes) -> Misfit | None         whether the inventory could ever run a request
preview(snapshot, job, now) -> Preview             what would happen to one more job
book(snapshot, wish, now) -> Offer                 a place for a booking, or the next free time
forecast(snapshot, now) -> dict[JobId, Eta]        when and where every job starts and ends
History(runs).estimate(work, now) -> Estimate | None
History(runs).remaining(work, elapsed_s, now, speed=, simulated=, progress=) -> Estimate | None
accrue_usage(usage, elapsed_s, cards=0, half_life_s=) -> float
"""

from .booking import Offer, book, overstay
from .estimates.commands import command_head
from .estimates.history import History
from .estimates.memory import MemorySuggestion, grow_after_oom, suggest_memory
from .estimates.progress import parse_tqdm
from .estimates.records import Outcome, Progress, Run, Work
from .estimates.speeds import MeasuredSpeed, refine_speeds
from .explain.waits import explain_booking
from .fair_share import accrue_usage, cards_held
from .feasibility import check_fit, largest_ram_mb, largest_vram_mb
from .forecasting import forecast, preview
from .gpu_types import (
    CPU_SPEED,
    canonical_type,
    default_usable_mb,
    nominal_mb,
    speed_from_tflops,
    table_speed,
    tflops_from_speed,
    type_matches,
)
from .model import (
    HAS,
    Allocation,
    Booking,
    Card,
    CardUse,
    Estimate,
    Files,
    Job,
    JobId,
    Loan,
    Node,
    Quota,
    Request,
    Running,
    Settings,
    Snapshot,
)
from .planner import Planner, plan
from .policies import POLICIES
from .quotas import OVER_LIMIT
from .repacking import REPACK_EVERY_S, repacked
from .results import (
    BookingState,
    Candidate,
    Eta,
    Eviction,
    Explanation,
    Misfit,
    Plan,
    Preemption,
    Preview,
    Start,
    Wait,
)

__all__ = [
    "CPU_SPEED",
    "HAS",
    "OVER_LIMIT",
    "POLICIES",
    "REPACK_EVERY_S",
    "Allocation",
    "Booking",
    "BookingState",
    "Candidate",
    "Card",
    "CardUse",
    "Estimate",
    "Eta",
    "Eviction",
    "Explanation",
    "Files",
    "History",
    "Job",
    "JobId",
    "Loan",
    "MeasuredSpeed",
    "MemorySuggestion",
    "Misfit",
    "Node",
    "Offer",
    "Outcome",
    "Plan",
    "Planner",
    "Preemption",
    "Preview",
    "Progress",
    "Quota",
    "Request",
    "Run",
    "Running",
    "Settings",
    "Snapshot",
    "Start",
    "Wait",
    "Work",
    "accrue_usage",
    "book",
    "canonical_type",
    "cards_held",
    "check_fit",
    "command_head",
    "default_usable_mb",
    "explain_booking",
    "forecast",
    "grow_after_oom",
    "largest_ram_mb",
    "largest_vram_mb",
    "nominal_mb",
    "overstay",
    "parse_tqdm",
    "plan",
    "preview",
    "refine_speeds",
    "repacked",
    "speed_from_tflops",
    "suggest_memory",
    "table_speed",
    "tflops_from_speed",
    "type_matches",
]
