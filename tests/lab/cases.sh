# shellcheck shell=bash
# What the labs share: building, and checking what a command prints.

passed=0 failed=0

# executable NAME CARGO_ARG...: builds, and prints the path of the target called NAME.
executable() {
    cargo "${@:2}" --quiet --message-format json-render-diagnostics |
        jq -rs --arg name "$1" '(.[] | select(.target.name == $name) | .executable) // error("not built")'
}

# program SOURCE: prints the path of the program whose source file ends so, such as examples/rping.rs.
# All labs share one build, so that none replaces a program that another is running. It optimises our
# own crates, with their debug assertions: that saves more time under emulation than it takes.
# Rustix too, or valgrind mistakes the padding in its results for uninitialised values.
program() {
    cargo build --locked --quiet --workspace --all-features --lib --bins \
        --example rping --example copy --example net_pipe --example loopback \
        --test lab --test iwarp --test shm --test teardown --test connect_by_ats --test dat \
        --config profile.dev.opt-level=1 --config 'profile.dev.package."*".opt-level=0' \
        --config profile.dev.package.rustix.opt-level=1 \
        --message-format json-render-diagnostics |
        jq -rs --arg source "/$1" 'first(.[] | select(.target.src_path // "" | endswith($source)))
            // error("not built") | .executable // .filenames[0]'
}

# expect STATUS TITLE PATTERN COMMAND...: COMMAND exits with STATUS, and its output, joined into one
# line, matches the extended regular expression PATTERN.
expect() {
    local output status=0
    output=$("${@:4}" 2>&1) || status=$?
    if [[ $status == "$1" && ${output//$'\n'/ } =~ $3 ]]; then
        passed=$((passed + 1))
        echo "ok    $2"
    else
        failed=$((failed + 1))
        printf 'FAIL  %s\n      wanted status %s and /%s/, got status %s and:\n%s\n' \
            "$2" "$1" "$3" "$status" "$output"
    fi
}
succeeds() { expect 0 "$@"; }
fails() { expect 1 "$@"; }

# rust_test NAME COMMAND...: runs one of the tests that cargo skips for want of a lab.
rust_test() { succeeds "${1//_/ }" 'ok\. 1 passed' "${@:2}" --ignored --exact "$1"; }

summary() {
    echo "$passed passed, $failed failed"
    ((failed == 0))
}
