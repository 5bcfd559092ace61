# Puts prun into a private cache and runs it. The lines sent ahead of these define `run`, `probe`,
# `key` (the binary's hash), `kilobytes` (the size of it all), `binary`, which fetches that, and
# `library`, which fetches the one that $said names.
fail() { printf '%s\n' "$1" >&2; exit 1; }
intact() { [ -f "$1" ] && [ "$(sha256sum <"$1")" = "$2  -" ]; }

# fetch INDEX NAME SIZE HASH: makes $folder/INDEX/NAME that file.
fetch() {
    intact "$folder/$1/$2" "$4" && return
    mkdir -p "$folder/$1" && part=$(mktemp "$folder/part.XXXXXX") || fail "cannot write in $folder"
    trap 'rm -f "$part"' EXIT
    trap 'exit 1' HUP PIPE TERM
    echo "@prun send $1"
    head -c "$3" >"$part" && intact "$part" "$4" && chmod 700 "$part" &&
        mv -f "$part" "$folder/$1/$2" || fail "the copy of $2 in $folder is damaged; is the disk full?"
}

# usable FOLDER: it is ours alone, programs in it can run, and it has the binary or room for it.
usable() {
    mkdir -p "$1" && [ ! -L "$1" ] && [ -O "$1" ] && chmod 700 "$1" && touch "$1/trial" &&
        chmod 700 "$1/trial" && [ -x "$1/trial" ] || return
    [ -f "$1/$key/0/prun" ] && return
    set -- $(df -Pk "$1" | tail -n 1)
    ! [ "$4" -lt "$kilobytes" ]
}

command -v sha256sum >/dev/null || fail "sha256sum is missing, so a copy cannot be verified"
mask=$(umask)
umask 077
folder=
for cache in "${XDG_CACHE_HOME:-$HOME/.cache}/prun/agents" "${TMPDIR:-/tmp}/prun-agents-$(id -u)"; do
    usable "$cache" 2>/dev/null && folder=$cache/$key && break
done
[ -n "$folder" ] || fail "neither ~/.cache nor the temporary directory has room for a private cache"

binary
saved=${LD_LIBRARY_PATH-}
until said=$(probe "$folder/0/prun" 2>&1); do
    index=
    library
    [ -n "$index" ] || fail "the copy does not run: ${said:-it crashed}"
    # Hosts may share the cache, so each library has a folder, and is used only where it is needed.
    case :${LD_LIBRARY_PATH-}: in *:"$folder/$index":*) fail "the copy does not run: $said" ;; esac
    export LD_LIBRARY_PATH="$folder/$index${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    export PRUN_AGENT_LIBRARY_PATH="$saved"
done
umask "$mask"
run "$folder/0/prun"
exit 1
