# Installs Debian's packages, or only unpacks them. For the other scripts to source.

# install_missing PACKAGE...
install_missing() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
  "${as_root[@]}" apt-get update -q
  "${as_root[@]}" apt-get install -q -y --no-install-recommends "$@"
}

# private_apt FOLDER ARCHITECTURE
# Makes apt's commands in this shell keep their state in FOLDER, and leave the system's alone. They
# see the release and its backports, for one processor, on a machine with nothing installed.
private_apt() {
  local state=$1 architecture=$2 mirror
  release=$(. /etc/os-release && echo "$VERSION_CODENAME")
  mkdir -p "$state"/{lists,archives}/partial
  touch "$state/status"
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $release")
  echo "deb ${mirror%%$'\n'*} $release-backports main" >"$state/sources.list"
  [[ ! -f /etc/apt/sources.list ]] || cat /etc/apt/sources.list >>"$state/sources.list"
  export APT_CONFIG=$state/apt.conf
  cat >"$APT_CONFIG" <<END
APT::Architecture "$architecture";
APT::Architectures { "$architecture"; };
APT::Install-Recommends "false";
APT::Sandbox::User "$(id -un)";
Debug::NoLocking "true";
Dir::Cache "$state";
Dir::Etc::SourceList "$state/sources.list";
Dir::State::Lists "$state/lists";
Dir::State::status "$state/status";
END
  # Some other source may have nothing for this processor.
  apt-get -qq update || true
}

# unpack FOLDER [OPTION...] PACKAGE...
# After private_apt, unpacks the packages and all that they depend on. None of their scripts runs.
unpack() {
  local into=$1 archives package
  archives=$(dirname "$APT_CONFIG")/archives
  apt-get -qq install --download-only "${@:2}"
  mkdir -p "$into"
  for package in "$archives"/*.deb; do
    dpkg-deb --extract "$package" "$into"
    rm "$package"
  done
}
