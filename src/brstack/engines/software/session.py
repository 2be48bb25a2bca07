"""Sets up one recording and runs it to its end."""

import gc
import resource
import shutil
import signal
from typing import TYPE_CHECKING

from brstack.engines import software
from brstack.engines.common import procfs
from brstack.engines.common.counter import CountSink
from brstack.engines.common.launch import Command, HeldSignals
from brstack.engines.common.output import Output
from brstack.engines.common.request import DEFAULT_DEPTH, Request, Sink
from brstack.engines.software.sampling.burst_controller import BurstController
from brstack.engines.software.sampling.bursts import Bursts
from brstack.engines.software.sampling.census import Census
from brstack.engines.software.sampling.clock import Clock
from brstack.engines.software.sampling.exact import Exact
from brstack.engines.software.sampling.scheduler import Scheduler
from brstack.engines.software.sampling.thread_log import Sampling
from brstack.engines.software.tracing import attach, privileges, unsupported
from brstack.engines.software.tracing.cache_manager import CacheMaker, CacheManager
from brstack.engines.software.tracing.control import Control
from brstack.engines.software.tracing.dispatcher import Dispatcher
from brstack.engines.software.tracing.group_witness import GroupWitness
from brstack.engines.software.tracing.supervisor import HELD_SIGNALS, Supervisor
from brstack.engines.software.tracing.task import Mode
from brstack.engines.software.tracing.tracees import Tracees
from brstack.model.errors import UnsupportedError

if TYPE_CHECKING:
    from brstack.engines.software.counting.mode import Counting


def count(request: Request, sink: CountSink) -> int:
    from brstack.engines.software.counting.mode import Counting

    counting = Counting(sink)
    status = record(request, sink, counting)
    counting.harvest.sweep(is_last=True)
    return status


def record(request: Request, sink: Sink, counting: "Counting | None" = None) -> int:
    pids = list(dict.fromkeys(map(attach.process_of, request.pids)))
    if not pids and privileges.are_lost(shutil.which(request.command[0]) or ""):
        raise UnsupportedError(
            f"cannot record {request.command[0]}: {unsupported.PRIVILEGED}; run brstack as root"
        )
    is_sampled = not (request.period or request.complete)
    if request.inherit and (pids or is_sampled) and not procfs.lists_children():
        raise UnsupportedError(
            "this kernel does not list a process's children (CONFIG_PROC_CHILDREN); "
            "give --no-inherit, or record a command with -c N"
        )
    command = Command(request.command, request.fixed_addresses) if request.command else None
    with HeldSignals(HELD_SIGNALS) as signals:
        try:
            output = Output(sink, request.complete and not counting)
            supervisor = _prepare(request, pids, command, signals, output, counting)
        except BaseException:
            if command:
                command.abandon()
            raise
        if command:
            command.start()
        supervisor.run()
    if command is None:
        return 0
    if supervisor.wait_status is None:  # it was only there to set the duration
        command.send(signal.SIGTERM)
        return 0
    return command.finish(supervisor.wait_status)


def _prepare(
    request: Request,
    pids: list[int],
    command: Command | None,
    signals: HeldSignals,
    output: Output,
    counting: "Counting | None",
) -> Supervisor:
    # Each recorded process takes a descriptor or two. The command has kept the limit that it had.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.freeze()
    clock = Clock()
    if pids:
        attach.join_ipc_namespace(pids[0])
    try:
        control = Control()
    except OSError as error:
        raise UnsupportedError(
            f"the software engine needs System V shared memory ({error.strerror}); "
            f"{unsupported.SHARED_MEMORY_LIMITS}, or the container's seccomp profile"
        ) from None
    sampling = Sampling(request.branch_filter, request.depth or DEFAULT_DEPTH, request.period or 0)
    sampling = sampling._replace(has_stacks=request.call_graph)
    is_launched = not pids
    if counting:
        mode: Mode = counting
    elif request.period or request.complete:
        mode = Exact(None if request.complete else sampling, clock, output)
    else:
        frequency = request.frequency or software.DEFAULT_FREQUENCY
        controller = BurstController(frequency, sampling.depth, is_launched, not request.frequency)
        mode = Bursts(sampling, controller, clock, output)
    maker = counting.harvest if counting else CacheMaker()
    tracees = Tracees(mode, CacheManager(control, mode, maker), output)
    tracees.only = () if request.inherit else tuple(pids) or (command.pid if command else 0,)
    for pid in pids:
        attach.take_process(tracees, pid)
    for pid in pids if request.inherit and mode.is_continuous else ():
        attach.take_descendants(tracees, pid)
    first = attach.seize_command(tracees, command) if command and is_launched else None
    witness = GroupWitness() if first else None
    scheduler = None
    if isinstance(mode, Bursts):
        orphans = attach.adopt_orphans(witness) if witness else list
        if first:
            mode.start_with_program(first)
        census = Census([first.pid] if first else pids, request.inherit, orphans)
        scheduler = Scheduler(tracees, mode, controller, census)
    dispatcher = Dispatcher(tracees, clock)
    return Supervisor(
        tracees, dispatcher, scheduler, control, signals, witness, command, request.duration
    )
