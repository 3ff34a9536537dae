# shellcheck shell=bash disable=SC2154
# The virtual clock's kernel. scripts/run and scripts/test source this after setup.sh. It prints to standard error only.

kernel_tools=$venv/kernel-tools

has_compiler() {
    has gcc strip && echo '#include <stdio.h>' | gcc -E - >/dev/null 2>&1
}

# Sets $kernel_packages to those that this machine lacks.
list_kernel_packages() {
    local name
    kernel_packages=()
    has_compiler || kernel_packages+=(gcc libc6-dev)
    has xz || kernel_packages+=(xz-utils)
    for name in make flex bison bc bzip2; do
        has "$name" || kernel_packages+=("$name")
    done
}

# Unpacked programs must be told where their files are. Of the unpacked libraries they get only those that this
# machine lacks, since its own C library must stay with its own loader.
wrap_kernel_tools() {
    local path name
    mkdir -p "$kernel_tools/"{wrappers,libraries}
    for path in "$kernel_tools"/{usr/,}lib/x86_64-linux-gnu/*.so*; do
        name=${path##*/}
        [ ! -e "$path" ] || [ -e "/lib/x86_64-linux-gnu/$name" ] || [ -e "/usr/lib/x86_64-linux-gnu/$name" ] ||
            ln -sfr "$path" "$kernel_tools/libraries/$name"
    done
    for name in gcc as ld ar nm objcopy objdump readelf strip make flex bison m4 bc xz bzip2; do
        for path in {usr/,}bin/"$name"; do
            [ -x "$kernel_tools/$path" ] || continue
            {
                cat <<'END'
#!/bin/sh
files=$(dirname "$0")/..
export LD_LIBRARY_PATH="$files/libraries" M4=m4
END
                # shellcheck disable=SC2016
                case $name in
                gcc) echo 'set -- --sysroot="$files" "$@"' ;;
                bison) echo 'export BISON_PKGDATADIR="$files/usr/share/bison"' ;;
                make) echo 'set -- MAKE=make "$@"' ;; # its own path may hold a space
                esac
                echo "exec \"\$files/$path\" \"\$@\""
            } >"$kernel_tools/wrappers/$name"
            chmod +x "$kernel_tools/wrappers/$name"
        done
    done
    touch "$kernel_tools/wrapped"
}

# Puts the unpacked tools on $PATH, if there are any.
find_kernel_tools() {
    local kernel_packages
    if [ -d "$kernel_tools/usr" ]; then
        [ -e "$kernel_tools/wrapped" ] || wrap_kernel_tools
        PATH=$kernel_tools/wrappers:$PATH
    fi
    list_kernel_packages
    [ ${#kernel_packages[@]} -eq 0 ]
}

# It never fails, because `testbed kernel` names what is still missing.
provide_kernel_tools() {
    # shellcheck disable=SC2034
    local kernel_packages unpack_all_dependencies=true # an unpacked compiler looks only in its own folder
    list_kernel_packages
    [ ${#kernel_packages[@]} -eq 0 ] || provide find_kernel_tools "$kernel_tools" "${kernel_packages[@]}" || true
}

# Prints built, failed, untried, or impossible.
kernel_state() {
    if [ "$(uname -sm)" = "Linux x86_64" ]; then "$venv/bin/python" -P -m testbed.backends.kernel; else echo impossible; fi
}

# Builds the kernel unless it is there, even if an earlier build failed. It fails if the build does, and does nothing
# on a processor that has no such kernel.
install_kernel() {
    local tied=(setpriv --pdeathsig TERM) # the build ends with this script
    local -x PATH=$PATH
    case $(kernel_state) in built | impossible) return ;; esac
    "${tied[@]}" true 2>/dev/null || tied=(env)
    echo "Building the kernel of the virtual clock. This happens once, and takes about five minutes on two cores." >&2
    provide_kernel_tools
    "${tied[@]}" "$venv/bin/python" -P -m testbed kernel </dev/null >&2
}

# Usage: prepare_kernel COMMAND [ARGUMENT]...   What `testbed COMMAND ...` needs of the kernel, as far as it can be had.
prepare_kernel() {
    local argument previous='' status=0
    for argument in "$@"; do
        case $previous=$argument in
        *=-h | *=--help | *=--predict | *=--dry-run | *--clock=real | *--device=cuda) return ;;
        esac
        previous=$argument
    done
    case $1 in
    kernel)
        case "$(kernel_state) $*" in
        impossible*) ;;
        failed* | untried* | *--force* | *--source*) provide_kernel_tools ;;
        esac
        ;;
    compare | bench | sweep | doctor)
        [ "$(kernel_state)" != untried ] || install_kernel || status=$?
        [ "$status" -ne 130 ] || exit 130 # Ctrl-C. After any other failure, the run goes on with the real clock
        ;;
    esac
}
