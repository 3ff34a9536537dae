# shellcheck shell=bash disable=SC2154
# Debian's packages, for the tests and the kernel's build. setup.sh sources it. It prints to standard error only.

has() {
    local program
    for program in "$@"; do command -v "$program" >/dev/null || return; done
}

# Usage: apt_install PACKAGE...   It fails unless this is root, or sudo needs no password.
apt_install() {
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    if [ "$(id -u)" -ne 0 ]; then
        sudo -n true 2>/dev/null || return
        apt=(sudo -n "${apt[@]}")
    fi
    # One broken source need not be the one that has the packages.
    [ -n "${apt_updated:-}" ] || "${apt[@]}" update || true
    apt_updated=true
    "${apt[@]}" install --yes --no-install-recommends "$@" >/dev/null
}

# Usage: apt_unpack FOLDER PACKAGE...
# The packages' files, and those of the dependencies that this machine lacks. It needs no privilege, and runs none of
# their scripts. Where $unpack_all_dependencies is set, it takes also those that the machine has.
apt_unpack() (
    folder=$1
    shift
    mkdir -p "$venv" && work=$(mktemp -d "$venv/unpacking.XXXXXX") || exit
    trap 'rm -rf "$work"' EXIT
    cd "$work" && mkdir -p lists/partial cache/archives/partial || exit
    apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache")
    apt+=(-o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)")
    [ -z "${unpack_all_dependencies:-}" ] || apt+=(-o Dir::State::status=/dev/null)
    "${apt[@]}" update || true
    "${apt[@]}" install --download-only --reinstall --yes --no-install-recommends "$@" || exit
    for package in cache/archives/*.deb; do
        dpkg-deb --extract "$package" files || exit
    done
    rm -rf "$folder" && mv files "$folder"
)

# Usage: provide FINDER FOLDER PACKAGE...
# Until the command FINDER succeeds: install the packages, or without privilege unpack them into FOLDER.
provide() {
    local finder=$1 folder=$2
    shift 2
    "$finder" && return
    has apt-get || return
    echo "Installing $*. This happens once." >&2
    { apt_install "$@" || apt_unpack "$folder" "$@"; } </dev/null >&2 || true
    "$finder"
}
