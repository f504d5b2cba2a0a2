# shellcheck shell=bash
# What the launch scripts share. Sourced, never run.

dry_run=

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
  say "$@"
  exit 2
}

# Prints the comment at the top of the running script.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

# Handles the options that every script has, and refuses unknown ones.
common_option() {
  case $1 in
    --dry-run) dry_run=1 ;;
    -h | --help) usage && exit ;;
    *) die "unknown option $1; see --help" ;;
  esac
}

# need_value OPTION VALUE
need_value() { [[ -n ${2-} ]] || die "$1 needs a value"; }

# need_number OPTION VALUE [LEAST]
need_number() {
  [[ ${2-} =~ ^(0|[1-9][0-9]{0,8})$ && $2 -ge ${3-1} ]] || die "$1 needs a whole number, ${3-1} or more"
}

# A name that both Cloud TPU and Kubernetes accept.
need_name() {
  local LC_ALL=C
  [[ $1 =~ ^[a-z]([a-z0-9-]*[a-z0-9])?$ ]] || die "give a name of small letters, digits and hyphens; see --help"
}

# Prints a line that any POSIX shell reads back as the same words.
quote() {
  local word line='' mark="'" escaped="'\\''" LC_ALL=C
  for word; do
    [[ $word =~ ^[A-Za-z0-9_./:=@%+,-]+$ ]] || word=$mark${word//"$mark"/"$escaped"}$mark
    line+=" $word"
  done
  printf '%s\n' "${line# }"
}

# A short number that stands for a command.
fingerprint() { quote "$@" | cksum | cut -d ' ' -f 1; }

# Runs a command, or in a dry run prints it.
act() {
  if [[ $dry_run ]]; then quote "$@"; else "$@"; fi
}

# Of the hosts' exit statuses, prints the one nearest to the cause. A host that loses another ends with 75, or is
# aborted (134), so those tell less than any other death.
most_telling() {
  local status rank best=0 best_rank=0
  for status; do
    case $status in
      0) rank=0 ;;
      130) rank=1 ;;
      75) rank=2 ;;
      134) rank=3 ;;
      1) rank=5 ;;
      2) rank=6 ;;
      *) rank=4 ;;
    esac
    if ((rank > best_rank)); then best=$status best_rank=$rank; fi
  done
  echo "$best"
}

# Whether a job that ended with this status would end the same way again.
is_final() { (($1 <= 2)); }
