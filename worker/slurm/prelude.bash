# Read before a batch script that bash runs. shell_lines.py points some of the script's lines at these.

# A profile may have replaced PATH, and with it the job's environment and srun.
_gpufleet_restore_path() {
    PATH=$GPUFLEET_SLURM_COMMANDS${GPUFLEET_ENVIRONMENT_PATH:+:$GPUFLEET_ENVIRONMENT_PATH}:$PATH
}

_gpufleet_give_up() {
    echo "Error: $1 is not on this node, so the script would run on another Python." \
        "Give sbatch --environment with uv.lock, environment.yml or requirements.txt." >&2
    exit 1
}

_gpufleet_pass_over() {
    echo "gpufleet: $1 is passed over, as the job has its --environment." >&2
}

# Succeeds if a file that activates an environment is there to be read.
_gpufleet_has() {
    [ -e "$1" ] && return
    case $1 in
        */activate) if [ -n "${GPUFLEET_ENVIRONMENT_PATH-}" ]; then _gpufleet_pass_over "$1"; else _gpufleet_give_up "$1"; fi ;;
    esac
    return 1
}

# Stands for `conda activate NAME` and its kin. The first argument is the program that the script named.
_gpufleet_activate() {
    local - program=$1
    set +u
    shift
    if [ -n "$GPUFLEET_ENVIRONMENT_PATH" ]; then
        _gpufleet_pass_over "$program activate $*"
        return
    fi
    if [ "$(type -t "$program")" != function ]; then
        program=${GPUFLEET_CONDA##*/}
        case $program in
            conda) eval "$("$GPUFLEET_CONDA" shell.bash hook)" ;;
            ?*) eval "$("$GPUFLEET_CONDA" shell hook --shell bash)" ;;
        esac
    fi
    [ -n "$program" ] && "$program" activate "$@" || _gpufleet_give_up "The conda environment $*"
}

shopt -q login_shell && _gpufleet_restore_path

# A login shell would have read one of these, and Slurm would have passed its function on.
if [ "$(type -t module)" != function ]; then
    for _gpufleet_file in /etc/profile.d/{modules,lmod,z00_lmod}.sh; do
        if [ -e "$_gpufleet_file" ]; then . "$_gpufleet_file"; break; fi
    done
fi
