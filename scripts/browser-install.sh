# shellcheck shell=bash disable=SC2154
# Sourced by scripts/test, after setup.sh. It prints to standard error only.

browser_packages=(chromium fonts-dejavu-core)
browser_unpacked=$venv/browser

# Puts an unpacked browser on $PATH, where the tests look for one.
find_browser() {
    [ -x "$browser_unpacked/bin/chromium" ] && export PATH=$PATH:$browser_unpacked/bin
    command -v chromium chromium-browser google-chrome >/dev/null
}

# Usage: apt_install_browser [sudo]
apt_install_browser() {
    local apt=("$@" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
    "${apt[@]}" update || true # one broken source need not be the one that has the packages
    "${apt[@]}" install --yes --no-install-recommends "${browser_packages[@]}"
}

# Without privilege, apt can still keep package lists of its own, and download what this machine lacks.
unpack_browser() (
    mkdir -p "$venv" && work=$(mktemp -d "$venv/browser.XXXXXX") || exit
    trap 'rm -rf "$work"' EXIT
    cd "$work" && mkdir -p lists/partial cache/archives/partial files/bin || exit
    apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o Debug::NoLocking=1)
    "${apt[@]}" update || true
    "${apt[@]}" install --download-only --yes --no-install-recommends "${browser_packages[@]}" || exit
    for package in cache/archives/*.deb; do
        dpkg-deb --extract "$package" files || exit
    done
    [ -x files/usr/lib/chromium/chromium ] || exit
    cat >files/bin/chromium <<'END'
#!/bin/sh
files=$(dirname "$0")/..
LD_LIBRARY_PATH=$(printf '%s:' "$files"/usr/lib/*-linux-* "$files"/usr/lib/*-linux-*/pulseaudio "$files"/lib/*-linux-*)
export LD_LIBRARY_PATH="$LD_LIBRARY_PATH$files/usr/lib/chromium"
exec "$files/usr/lib/chromium/chromium" "$@"
END
    chmod +x files/bin/chromium && rm -rf "$browser_unpacked" && mv files "$browser_unpacked"
)

install_browser() {
    find_browser && return
    if ! command -v apt-get >/dev/null; then
        echo "The browser tests will not run: put chromium or google-chrome on \$PATH." >&2
        return
    fi
    echo "Installing ${browser_packages[*]}. This happens once." >&2
    if [ "$(id -u)" -eq 0 ]; then
        apt_install_browser
    elif sudo -n true 2>/dev/null; then
        apt_install_browser sudo -n
    else
        unpack_browser
    fi </dev/null >&2 || true
    find_browser || fail "cannot install Chromium. On Debian: sudo apt-get install ${browser_packages[*]}"
}
