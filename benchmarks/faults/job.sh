# job.sh LINES WIDTH FILES FAILS_ONCE EXIT_CODE
# Every line goes to the log, and to a file that gpufleet knows nothing of. So does a list of what it was given.
truth="$TRUTH/$GPUFLEET_JOB_ID.$GPUFLEET_ATTEMPT.$$"
trap 'stopped=1' TERM

say() {
    read -r now _ < /proc/uptime
    printf "%s %-$2s\n" "$now" "$1" >> "$truth"
    printf "%s %-$2s\n" "$now" "$1"
}

# write PATH MARK SIZE: the mark, padded to the size. It waits out a full disk.
write() {
    until [ -n "$stopped" ] || { printf "%-$3s" "$GPUFLEET_JOB_ID $2" > "$1"; } 2> /dev/null; do
        sleep 0.5
    done
    [ -z "$stopped" ]
}

# save LINE: a checkpoint of FILES small files and a large one, in place of the older ones.
save() {
    name="save-$GPUFLEET_ATTEMPT-$1" count=0
    folder="$GPUFLEET_CHECKPOINT_DIR/$name"
    mkdir -p "$folder" || return
    while [ $((count += 1)) -le "$files" ]; do
        write "$folder/$NODE_RANK-$count" "$name $NODE_RANK-$count" 400 || return
    done
    write "$folder/$NODE_RANK-large" "$name $NODE_RANK-large" 300000 || return
    write "$folder/.manifest" "$NODE_RANK" 1 && mv "$folder/.manifest" "$folder/manifest.json" || return
    for old in "$GPUFLEET_CHECKPOINT_DIR"/save-*; do
        [ "$old" = "$folder" ] || rm -r "$old"
    done
    write "state-$NODE_RANK" "$name" 2000 && say "saved $name" 1
}

files=$3
if [ "$GPUFLEET_ATTEMPT" != 1 ]; then
    (cd .. && find checkpoint code -type f -exec sha256sum {} +) > "$TRUTH.given/${truth##*/}"
fi
say "$HOST cards=$CUDA_VISIBLE_DEVICES $NODE_RANK" 1
line=0
while [ $((line += 1)) -le "$1" ] && [ -z "$stopped" ]; do
    sleep 0.5 &
    wait
    say "$line" "$2"
    [ $((line % 8)) != 2 ] || save "$line" 2> /dev/null
done
[ "$4$GPUFLEET_ATTEMPT" != 11 ] || exit 4
write "$GPUFLEET_OUTPUT_DIR/result" "$GPUFLEET_ATTEMPT $HOST" "$(($2 * 60))" || exit 143
write model "$GPUFLEET_ATTEMPT $HOST" 1000 || exit 143
say finished 1
exit "$5"
