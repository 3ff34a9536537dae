# shellcheck shell=bash disable=SC2154,SC2034
# Sourced by scripts/in-uml, after setup.sh. It prints to standard error only.

uml_packages=(user-mode-linux kmod)
uml_unpacked=$venv/uml

# Sets $uml_kernel, $uml_modules and $uml_kmod.
find_uml() {
    local prefix
    for prefix in "" "$uml_unpacked"; do
        uml_kernel=$prefix/usr/bin/linux.uml
        uml_modules=$prefix/usr/lib/uml/modules
        for uml_kmod in "$prefix"/{usr/bin,bin}/kmod; do
            [ -x "$uml_kernel" ] && [ -d "$uml_modules" ] && [ -x "$uml_kmod" ] && return
        done
    done
    return 1
}

# Usage: apt_install_uml [sudo]
apt_install_uml() {
    local apt=("$@" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
    "${apt[@]}" update || true # one broken source need not be the one that has the packages
    "${apt[@]}" install --yes --no-install-recommends "${uml_packages[@]}"
}

# Without privilege, apt can still keep package lists of its own, and download.
unpack_uml() (
    mkdir -p "$venv" && work=$(mktemp -d "$venv/uml.XXXXXX") || exit
    trap 'rm -rf "$work"' EXIT
    cd "$work" && mkdir -p lists/partial cache || exit
    apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache")
    "${apt[@]}" update || true
    "${apt[@]}" download "${uml_packages[@]}" || exit
    for package in *.deb; do
        dpkg-deb --extract "$package" files || exit
    done
    rm -rf "$uml_unpacked" && mv files "$uml_unpacked"
)

install_uml() {
    find_uml && return
    command -v apt-get >/dev/null ||
        fail "user-mode-linux is installed with apt-get, which this machine lacks. Use Debian, or a container of it."
    echo "Installing ${uml_packages[*]}. This happens once." >&2
    if [ "$(id -u)" -eq 0 ]; then
        apt_install_uml
    elif sudo -n true 2>/dev/null; then
        apt_install_uml sudo -n
    else
        unpack_uml
    fi </dev/null >&2 || true
    find_uml || fail "cannot install user-mode-linux. On Debian for x86: sudo apt-get install ${uml_packages[*]}"
}
