"""The options of `sbatch` and `srun`, read as getopt reads them."""

from collections.abc import Sequence

from gpufleet.errors import UserError

Options = dict[str, str]
"""By long name. A flag's value is empty."""

# A name that ends in = takes a value, and one that ends in ? may have one after an equals sign.
_SHARED = """
    A,account= acctg-freq= bb= bbf= b,begin= D,chdir= cluster-constraint= M,clusters= comment= C,constraint=
    container= contiguous S,core-spec= cores-per-socket= cpu-freq= cpus-per-gpu= c,cpus-per-task= deadline=
    delay-boot= d,dependency= m,distribution= e,error= x,exclude= exclusive? export= B,extra-node-info=
    gpu-bind= gpu-freq= G,gpus= gpus-per-node= gpus-per-socket= gpus-per-task= gres= gres-flags= hint= H,hold
    i,input= J,job-name= L,licenses= mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu=
    mincpus= network= nice? k,no-kill? F,nodefile= w,nodelist= N,nodes= n,ntasks= ntasks-per-core=
    ntasks-per-gpu= ntasks-per-node= ntasks-per-socket= open-mode= o,output= O,overcommit s,oversubscribe
    p,partition= power= prefer= priority= profile= propagate? q,qos= Q,quiet reboot reservation= signal=
    sockets-per-node= spread-job switches= thread-spec= threads-per-core= t,time= time-min= tmp= tres-bind=
    tres-per-task= use-min-nodes v,verbose wckey=
"""
SBATCH = f"""{_SHARED}
    a,array= batch= export-file= get-user-env? ignore-pbs kill-on-invalid-dep= no-requeue parsable requeue
    test-only W,wait wait-all-nodes= wrap=
"""
SRUN = f"""{_SHARED}
    accel-bind= cpu-bind= X,disable-status exact I,immediate? jobid= K,kill-on-bad-exit? l,label mpi=
    multi-prog overlap E,preserve-env pty r,relative= resv-ports? task-epilog= task-prolog= u,unbuffered
    W,wait= whole
"""
_OTHER_SPELLINGS = {"tasks-per-node": "ntasks-per-node", "cpu_bind": "cpu-bind", "workdir": "chdir"}


def parse(words: Sequence[str], table: str) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the leading options, each with its value, and the words after them."""
    takes = {entry.rpartition(",")[2].rstrip("=?"): entry[-1] for entry in table.split()}
    letters = {entry[0]: entry[2:].rstrip("=?") for entry in table.split() if entry[1] == ","}
    found, rest = [], list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        if (word := rest.pop(0)) == "--":
            break
        if word.startswith("--"):
            typed, is_joined, value = word[2:].partition("=")
            name = _full_name(typed, takes)
            if is_joined and takes[name] not in "=?":
                raise UserError(f"--{name} takes no value; remove the = and what follows")
        elif (name := letters.get(word[1], "")) and takes[name] in "=?":
            value = is_joined = word[2:]
        elif name:
            rest[:0], value, is_joined = [f"-{word[2:]}"] * bool(word[2:]), "", ""
        else:
            raise UserError(f"{word[:2]} is not an option that gpufleet knows; correct it, or remove it")
        if takes[name] == "=" and not is_joined:
            if not rest:
                raise UserError(f"--{name} needs a value; write --{name}=VALUE")
            value = rest.pop(0)
        found.append((name, value))
    return found, rest


def _full_name(typed: str, names: dict[str, str]) -> str:
    typed = _OTHER_SPELLINGS.get(typed, typed)
    meant = [typed] if typed in names else [name for name in names if typed and name.startswith(typed)]
    if len(meant) == 1:
        return meant[0]
    if meant:
        raise UserError(f"--{typed} could be --{' or --'.join(meant[:4])}; write it out")
    import difflib

    nearest = difflib.get_close_matches(typed[:60].lower(), names, n=1)
    advice = f"did you mean --{nearest[0]}?" if nearest else "correct it, or remove it"
    raise UserError(f"--{typed:.60} is not an option that gpufleet knows; {advice}")
