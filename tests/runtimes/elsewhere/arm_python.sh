#!/usr/bin/env bash
# Makes FOLDER/python: Debian's Python for ARM64 under qemu-user, with what the kernels' tests import.
# It changes nothing outside FOLDER. Usage: arm_python.sh FOLDER HOSTS_PYTHON
set -euo pipefail
folder=$(realpath -m "$1") host=$2
mkdir -p "$folder"/{lists/partial,cache/archives/partial,root}
touch "$folder/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)"
  -o Dir::State::lists="$folder/lists" -o Dir::State::status="$folder/status" -o Dir::Cache="$folder/cache")
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6
for package in "$folder"/cache/archives/*.deb; do dpkg -x "$package" "$folder/root"; done
[ -e "$folder/root/lib" ] || ln -s usr/lib "$folder/root/lib"

version=$(readlink "$folder/root/usr/bin/python3" | sed s/python//)
"$host" -m pip install --quiet --upgrade --target "$folder/packages" --only-binary :all: --python-version "$version" \
  --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 numpy networkx lupa safetensors rich filelock filetype \
  pytest pytest-xdist
# The compiler stays the host's, which is faster and makes the same code.
ln -sfn "$("$host" -c 'import ziglang; print(ziglang.__path__[0])')" "$folder/packages/ziglang"

cat >"$folder/python" <<END
#!/bin/sh
export PYTHONHOME="$folder/root/usr" PYTHONPATH="$folder/packages\${PYTHONPATH:+:\$PYTHONPATH}"
exec "$(command -v qemu-aarch64)" -cpu neoverse-n1 -L "$folder/root" -0 "$folder/python" "$folder/root/usr/bin/python3" "\$@"
END
chmod +x "$folder/python"
