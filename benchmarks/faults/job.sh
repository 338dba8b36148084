# job.sh LINES WIDTH EXIT_CODE
# Every line goes to the log, and to a file that gpufleet knows nothing of.
truth="$TRUTH/$GPUFLEET_JOB_ID.$GPUFLEET_ATTEMPT.$$"
trap 'stopped=1' TERM

say() {
    read -r now _ < /proc/uptime
    printf "%s %-$2s\n" "$now" "$1" >> "$truth"
    printf "%s %-$2s\n" "$now" "$1"
}

say "$HOST cards=$CUDA_VISIBLE_DEVICES" 1
line=0
while [ $((line += 1)) -le "$1" ] && [ -z "$stopped" ]; do
    sleep 0.5 &
    wait
    say "$line" "$2"
done
until [ -n "$stopped" ] || { echo "$GPUFLEET_ATTEMPT" > "$GPUFLEET_OUTPUT_DIR/$HOST"; } 2> /dev/null; do
    sleep 0.5
done
[ -z "$stopped" ] || exit 143
say finished 1
exit "$3"
